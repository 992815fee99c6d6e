# kind: view-write
# compare: q.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
q = nn.Linear(4, 2)
opt = torch.optim.SGD(q.parameters(), lr=0.1)
s, r = torch.randn(6, 4), torch.randn(5, 2)
@torch.no_grad()
def next_values(v):
    return v[1:].clone()
# %% check
for it in range(2):
    values = q(s)
    target = next_values(values)
    target += r
    loss = F.mse_loss(values[:-1], target)
    opt.zero_grad()
    loss.backward()
    opt.step()
