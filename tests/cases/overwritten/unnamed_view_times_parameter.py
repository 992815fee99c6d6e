"""An unnamed view is saved by a product, then its base is assigned to."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: base.grad; gain.grad; grid

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
base = nn.Parameter(torch.tensor([[1.5]]))
gain = nn.Parameter(torch.tensor(4.0))

# %% check
grid = base * 2
scaled = grid[0] * gain  # <- saves
grid[0] = scaled  # <- writes
scaled.sum().backward()
