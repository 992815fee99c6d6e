# kind: saved-modified
# rewrite: fix
# verify: not tried
# set: aimed at the rules
# compare: out; m.fc.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self, preact=False):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True))
        self.pre = nn.ReLU(inplace=True) if preact else None
    def forward(self, x):
        h = self.fc(x)
        if self.pre is not None:
            h = self.fc(self.pre(h)) + h
        return self.head(h)  # <- saves, writes
m, x = Net(), torch.randn(5, 4)
# %% check
m(x).sum().backward()
out = Net(preact=True)(x)
