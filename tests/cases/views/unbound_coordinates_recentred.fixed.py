"""Predicted coordinates are unbound and then each moved to the image centre."""
# kind: view-write
# compare: net.weight.grad; radius

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(3, 2)
features = torch.randn(5, 3)

# %% check
u, v = net(features).unbind(-1)
u = u - 0.5
v = v - 0.25
radius = torch.hypot(u, v)
radius.mean().backward()
