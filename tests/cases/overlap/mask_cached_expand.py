# kind: overlap-write
# rewrite: choice
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
lin = nn.Linear(3, 3)
B = 2
causal = torch.triu(torch.ones(3, 3), 1).bool().expand(B, 3, 3)
def attend(x, pad):
    mask = causal
    mask |= pad[:, None, :]  # <- writes
    return lin(x).masked_fill(mask, -1e4).softmax(-1)
xs = torch.randn(2, B, 3, 3)
pads = torch.tensor([[[0, 1, 1], [0, 0, 1]], [[0, 0, 0], [0, 0, 0]]]).bool()
# %% check
for x, pad in zip(xs, pads):
    (attend(x, pad) * x).sum().backward()
