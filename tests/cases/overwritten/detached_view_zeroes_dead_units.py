"""Activations are thresholded through detach(); a later cell plots them."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: h; layer.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layer = nn.Linear(4, 3)
x = torch.randn(6, 4)

# %% check
h = torch.sigmoid(layer(x))  # <- saves
loss = h.sum()
shown = h.detach()
shown *= 255  # <- writes
loss.backward()
