# kind: silent-write
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint
lin, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
mask = torch.zeros(4)
def block(h):
    return torch.tanh(lin(h) + mask)
# %% check
h = x
for i in range(3):
    mask[i] = -2.0
    h = block(h)
h.sum().backward()
