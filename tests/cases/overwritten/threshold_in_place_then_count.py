"""Two noise draws are thresholded in place and then added up."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: votes; layer.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layer = nn.Linear(4, 3)
x = torch.randn(6, 4)

# %% check
u = torch.rand(6, 3)
loss = (layer(x) * u).mean()  # <- saves
u.gt_(0.5)  # <- writes
loss.backward()
votes = u + u.roll(1, 0)
