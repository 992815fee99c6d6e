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
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(6, 4), torch.randint(3, (6,))
def augment(x):
    out = x.detach()
    out += 0.5 * torch.randn_like(out)  # <- writes
    return out
# %% check
for it in range(3):
    loss = F.cross_entropy(net(x), y) + F.cross_entropy(net(augment(x)), y)  # <- saves
    opt.zero_grad()
    loss.backward()
    opt.step()
