"""A pre-activation block starts with an in-place LeakyReLU and is handed a leaf for saliency."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: probe.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

block = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.Linear(4, 2))

# %% check
probe = torch.randn(3, 4, requires_grad=True)
score = block(probe)[:, 0].sum()  # <- writes
score.backward()
