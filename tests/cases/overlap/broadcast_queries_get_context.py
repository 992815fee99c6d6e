"""Learned queries are expanded over the batch and then given a per-sample context with +=."""
# kind: overlap-write
# rewrite: fix
# verify: no reference
# compare: slots.grad; context.weight.grad; queries

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

slots = torch.randn(3, 4, requires_grad=True)
context = nn.Linear(2, 4)
scenes = torch.randn(5, 2)

# %% check
queries = F.layer_norm(slots, (4,)).expand(5, 3, 4)
queries += context(scenes)[:, None]  # <- writes
queries.tanh().pow(2).mean().backward()
