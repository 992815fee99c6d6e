# kind: silent-write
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
    out = torch.sigmoid(net(x))
    pred = out.data.clone()
    pred[pred >= 0.5] = 1
    pred[pred < 0.5] = 0
    acc = (pred == y).float().mean()
    loss = F.mse_loss(out, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
