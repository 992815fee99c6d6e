# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: stem.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
stem = nn.Linear(4, 4)
ops = nn.ModuleList([nn.Sequential(nn.LeakyReLU(0.1, inplace=True), nn.Linear(4, 4)) for _ in range(3)])
x = torch.randn(5, 4)
# %% check
h = stem(x)
sum(op(h) for op in ops).sum().backward()  # <- saves, writes
