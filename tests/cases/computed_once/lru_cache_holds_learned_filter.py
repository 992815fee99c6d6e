"""A memoised function returns a filter built from a trained parameter."""
# kind: graph-reused
# rewrite: choice
# set: second blind set
# compare: cutoff; head.weight; head.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import functools
cutoff = nn.Parameter(torch.tensor(0.7))
head = nn.Linear(1, 1)
opt = torch.optim.SGD([cutoff, *head.parameters()], lr=0.1)
@functools.lru_cache(maxsize=None)
def window(n):
    return torch.exp(-cutoff * torch.arange(n))  # <- saves
signals = [torch.randn(4, n) for n in (3, 5, 3, 5)]

# %% check
for s in signals:
    pooled = (s * window(s.shape[1])).sum(1, keepdim=True)
    loss = F.mse_loss(head(pooled), s[:, 1:2])
    opt.zero_grad()
    loss.backward()
    opt.step()
