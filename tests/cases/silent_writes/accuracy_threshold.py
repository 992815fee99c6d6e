# kind: silent-write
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
# %% check
for it in range(3):
    out = torch.sigmoid(net(x))  # <- saves
    pred = out.data
    pred[pred >= 0.5] = 1  # <- writes
    pred[pred < 0.5] = 0  # <- writes
    acc = (pred == y).float().mean()
    loss = F.mse_loss(out, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
