# kind: saved-modified
# compare: stem.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.g, self.f = nn.LeakyReLU(0.1), nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        y = x * torch.sigmoid(self.g(self.act(x)))
        return y + self.f(self.act(x))
stem, m, x = nn.Linear(4, 4), Block(), torch.randn(5, 4)
# %% check
m(stem(x)).sum().backward()
