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
class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleList([nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(3)])
    def forward(self, x):
        return sum(op(x) for op in self.ops)  # <- saves, writes
stem, cell, x = nn.Linear(4, 4), Cell(), torch.randn(5, 4)
# %% check
cell(stem(x)).sum().backward()
