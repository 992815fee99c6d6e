"""The library is imported as th, and `torch` is the welding torch's position."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias

# %% setup
import torch as th
from torch import nn
th.manual_seed(0)

net = nn.Linear(2, 2)
opt = th.optim.SGD(net.parameters(), lr=0.1)
seam = th.randn(4, 2)

# %% check
for epoch in range(3):
    torch = th.tensor([0.3, -0.2])
    cost = 0
    for point in seam:
        move = net(torch)  # <- saves
        torch.add_(move, alpha=0.5)  # <- writes
        cost = cost + (torch - point).abs().sum()
    opt.zero_grad()
    cost.backward()
    opt.step()
