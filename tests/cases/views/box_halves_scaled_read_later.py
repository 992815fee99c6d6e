"""Box centres are scaled through a chunk; the boxes are drawn in a later cell."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: boxes; head.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

head = nn.Linear(5, 4)
x, goal = torch.randn(3, 5), torch.rand(3, 2) * 10

# %% check
boxes = torch.sigmoid(head(x))
centre, size = boxes.chunk(2, dim=1)
centre *= 10  # <- writes
loss = F.mse_loss(centre, goal) + size.mean()
loss.backward()
