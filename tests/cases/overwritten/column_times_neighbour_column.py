"""A price column is multiplied in place by the quantity column of the same tensor."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(3, 2)
orders = torch.randn(6, 3)

# %% check
x = net(orders)
x[:, 0] *= x[:, 1]  # <- saves, writes
loss = (x - 1).pow(2).mean()
loss.backward()
