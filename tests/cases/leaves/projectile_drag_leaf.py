# kind: leaf-write
# rewrite: choice
# set: aimed at the rules
# compare: v0.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
v0 = torch.tensor([3.0,4.0], requires_grad=True)
g = torch.tensor([0.0,-9.8]); dt = 0.05
# %% check
v = v0
pos = torch.zeros(2)
for t in range(20):
    v += g * dt  # <- writes
    v *= 0.95
    pos = pos + v * dt
miss = ((pos - torch.tensor([2.0,0.0]))**2).sum()
miss.backward()
