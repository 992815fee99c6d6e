"""A low-rank update added to a layer's weight for each forward pass."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: A; B; base.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

base = nn.Linear(4, 4)
A = nn.Parameter(torch.randn(2, 4) * 0.3)
B = nn.Parameter(torch.zeros(4, 2))
opt = torch.optim.SGD([A, B], lr=0.2)
x, y = torch.randn(16, 4), torch.randn(16, 4)

# %% check
for step in range(4):
    W = base.weight
    W += B @ A  # <- writes
    loss = F.mse_loss(F.linear(x, W, base.bias), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
