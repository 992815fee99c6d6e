# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: net.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(8, 4), torch.rand(8, 1).round()
def dice(p, y):
    with torch.no_grad():
        p[p > 0.5] = 1  # <- writes
        p[p <= 0.5] = 0  # <- writes
        return 2 * (p * y).sum() / (p.sum() + y.sum())
# %% check
for it in range(3):
    out = torch.sigmoid(net(x))  # <- saves
    score = dice(out, y)
    loss = F.mse_loss(out, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
