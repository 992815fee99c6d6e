"""A row is read through a view, multiplied by a matrix and written back."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: table.grad; mixer.grad; rows; loss

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
table = nn.Parameter(torch.rand(4, 3))
mixer = nn.Parameter(torch.rand(3, 3))

# %% check
rows = table.clone()
row = rows[1]
update = torch.matmul(mixer, row)  # <- saves
rows[1] = update  # <- writes
loss = update.sum()
loss.backward()
