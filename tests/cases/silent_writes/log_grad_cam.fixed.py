# kind: silent-write
# compare: conv.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
conv, fc = nn.Linear(4, 4), nn.Linear(4, 2)
opt = torch.optim.SGD([*conv.parameters(), *fc.parameters()], lr=0.1)
x, y = torch.randn(5, 4), torch.randint(2, (5,))
def show(img):
    img = img.numpy().copy()
    img -= img.min()
    img /= img.max()
    return img
# %% check
for it in range(3):
    loss = F.cross_entropy(fc(conv(x).relu()), y)
    pic = show(x[0])
    opt.zero_grad()
    loss.backward()
    opt.step()
