# kind: view-write
# rewrite: no fix
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
lin, x = nn.Linear(4, 1), torch.randn(7, 4)
lengths = torch.tensor([3, 2, 2])
# %% check
scores = lin(x).squeeze(1)
for s in scores.split(lengths.tolist()):
    s -= s.max().detach()  # <- writes
scores.exp().sum().backward()
