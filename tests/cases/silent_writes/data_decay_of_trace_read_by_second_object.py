"""A trace is decayed through .data after a product saved it, and a monitor shares it."""
# kind: silent-write
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net.weight.grad; monitor.trace; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from types import SimpleNamespace
net = nn.Linear(3, 4)
synapse = SimpleNamespace(trace=torch.ones(4))
monitor = SimpleNamespace(trace=synapse.trace)
spikes = torch.randn(4, 2, 3)

# %% check
loss = 0
for s in spikes:
    current = net(s) * synapse.trace  # <- saves
    synapse.trace.data.mul_(0.6)  # <- writes
    loss = loss + (current - monitor.trace.sum()).pow(2).mean()
loss.backward()
