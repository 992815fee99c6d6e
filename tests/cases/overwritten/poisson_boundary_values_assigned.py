"""Dirichlet values are assigned into the output of a network that ends in tanh."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net[0].weight; net[0].bias; net[2].weight; net[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1), nn.Tanh())
opt = torch.optim.SGD(net.parameters(), lr=0.05)
grid = torch.linspace(0, 1, 7).unsqueeze(1)
source = 0.1 * torch.sin(3.14 * grid)

# %% check
for it in range(4):
    u = net(grid)  # <- saves
    u[0] = 0.0  # <- writes
    u[-1] = 1.0  # <- writes
    residual = u[2:] - 2 * u[1:-1] + u[:-2] + source[1:-1]
    loss = residual.square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
