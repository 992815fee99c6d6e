# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: k.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
k = torch.tensor(0.7, requires_grad=True)
# %% check
y = torch.zeros(6, requires_grad=True)
y[0] = 1.0  # <- writes
for t in range(5):
    rate = k * (t + 1)
    y[t+1] = y[t] - 0.1 * rate
loss = (y**2).sum() + k**2
loss.backward()
