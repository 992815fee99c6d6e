# kind: saved-modified
# rewrite: no fix
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint
lin, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
mask = torch.ones(4)
def block(h):
    return torch.tanh(lin(h) * mask)
# %% check
a = checkpoint(block, x, use_reentrant=False)
reg = (x * mask).sum()  # <- saves
mask[0] = 0  # <- writes
(a.sum() + reg + block(x).sum()).backward()
