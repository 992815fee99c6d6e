"""Sinkhorn iterations that normalise rows and columns of one matrix."""
# kind: saved-modified
# compare: src.grad; cost

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def sinkhorn(c, eps=1.0, iters=3):
    plan = torch.exp(-c / eps)
    for _ in range(iters):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
    return plan

src = torch.randn(4, 2, requires_grad=True)
dst = torch.randn(4, 2)

# %% check
c = (src[:, None] - dst[None]).pow(2).sum(-1)
cost = (sinkhorn(c) * c).sum()
cost.backward()
