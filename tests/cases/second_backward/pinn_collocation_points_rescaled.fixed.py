"""Collocation points are stretched to the domain after requires_grad was set."""
# kind: graph-reused
# compare: net[0].weight; net[0].bias; net[2].weight; net[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
opt = torch.optim.Adam(net.parameters(), lr=0.02)
lower, upper = torch.tensor([-1.0]), torch.tensor([2.0])

# %% check
t = lower + (upper - lower) * torch.rand(8, 1, requires_grad=True)
t = t.detach().requires_grad_()
for epoch in range(4):
    u = net(t)
    du = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)[0]
    loss = (du + u).pow(2).mean() + (net(torch.zeros(1, 1)) - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
