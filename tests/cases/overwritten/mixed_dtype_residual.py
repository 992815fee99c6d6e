"""A float64 offset from NumPy is added in place to a float32 activation."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: layer.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import numpy as np
layer, head = nn.Linear(4, 3), nn.Linear(3, 1)
x = torch.randn(6, 4)
offset = torch.from_numpy(np.linspace(0, 1, 3))

# %% check
h = torch.tanh(layer(x))  # <- saves
h += offset  # <- writes
loss = head(h).pow(2).mean()
loss.backward()
