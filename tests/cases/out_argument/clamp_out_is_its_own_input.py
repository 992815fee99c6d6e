"""Torques are limited NumPy-style, by passing the tensor as its own out argument."""
# kind: out-argument
# rewrite: fix
# verify: no reference
# compare: net.weight.grad; torque

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(3, 2)
state = 2 * torch.randn(6, 3)

# %% check
torque = net(state)
torch.clamp(torque, -1, 1, out=torque)  # <- writes
(torque - 0.3).pow(2).mean().backward()
