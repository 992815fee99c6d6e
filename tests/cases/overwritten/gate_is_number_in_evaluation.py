"""A gate that is a tensor in training and the default number in evaluation."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: layer.weight.grad; plain

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layer = nn.Linear(4, 3)
x = torch.randn(6, 4)
gate = torch.ones(3)

def gated(x, gate=1.0):
    return layer(x) * gate  # <- saves

# %% check
loss = gated(x, gate).pow(2).mean()
gate *= 0.9  # <- writes
loss.backward()
plain = gated(x)
