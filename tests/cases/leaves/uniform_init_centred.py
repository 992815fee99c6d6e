"""Uniform initial weights that are centred after the optimizer is made."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: w; b

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

x = torch.randn(32, 3)
y = x @ torch.tensor([1.0, -2.0, 0.5]) + 1
w = torch.rand(3, requires_grad=True)
b = torch.zeros(1, requires_grad=True)
opt = torch.optim.SGD([w, b], lr=0.1)

# %% check
w -= 0.5  # <- writes
for step in range(10):
    loss = F.mse_loss(x @ w + b, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
