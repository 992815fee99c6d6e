# kind: silent-write
# rewrite: fix
# verify: verified
# set: aimed at the rules
# compare: lin.weight.grad; x.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint
lin, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
temp = torch.ones(())
def block(h):
    return torch.tanh(lin(h) / temp)  # <- saves
# %% check
for it in range(2):
    loss = checkpoint(block, x, use_reentrant=True).sum()
    temp *= 0.5  # <- writes
    loss.backward()
