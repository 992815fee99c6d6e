"""The output of a reentrant checkpoint is added onto the input that it kept for recomputation."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: stem.weight.grad; block[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)

stem = nn.Linear(3, 4)
block = nn.Sequential(nn.Linear(4, 4), nn.GELU())
x = torch.randn(5, 3)

# %% check
h = stem(x)
update = checkpoint(block, h, use_reentrant=True)  # <- saves
h += update  # <- writes
loss = h.pow(2).mean()
loss.backward()
