# kind: overlap-write
# compare: cell.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
cell, x = nn.Linear(4, 4), torch.randn(3, 2, 4)
h0 = torch.zeros(1, 4)
# %% check
h = h0.expand(2, 4)
for t in range(3):
    h = h + torch.tanh(cell(h) + x[t])
h.sum().backward()
