# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
lin, xs = nn.Linear(4, 4), torch.randn(3, 4)
class Memory:
    def __init__(self):
        self.keys, self.n = torch.zeros(3, 4), 0
    def write(self, k):
        self.keys[self.n] = k  # <- writes
        self.n += 1
        return k
# %% check
mem, loss = Memory(), 0
for x in xs:
    scores = mem.keys @ mem.write(lin(x))  # <- saves
    loss = loss + scores.logsumexp(0)
loss.backward()
