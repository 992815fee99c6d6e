# kind: overlap-write
# compare: net.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("grid", torch.linspace(-1, 1, 4).expand(3, 4))
    def forward(self, flow):
        grid = self.grid
        grid = grid + flow
        return grid.sin()
net, warp, x = nn.Linear(4, 4), Warp(), torch.randn(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
# %% check
for it in range(3):
    opt.zero_grad()
    warp(net(x)).sum().backward()
    opt.step()
