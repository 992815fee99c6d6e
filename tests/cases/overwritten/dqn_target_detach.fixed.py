# kind: saved-modified
# compare: q.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
q = nn.Linear(4, 3)
opt = torch.optim.SGD(q.parameters(), lr=0.1)
s, a, r = torch.randn(5, 4), torch.randint(3, (5,)), torch.randn(5)
# %% check
for it in range(3):
    pred = torch.tanh(q(s))
    target = pred.detach().clone()
    target[torch.arange(5), a] = r
    loss = F.mse_loss(pred, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
