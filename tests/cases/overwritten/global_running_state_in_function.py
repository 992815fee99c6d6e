"""A global running level that a function updates in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: w.grad; level

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

w = torch.ones(3, requires_grad=True)
level = torch.ones(3)

def tick(x):
    global level
    out = w * level  # <- saves
    level += x  # <- writes
    return out

# %% check
loss = sum(tick(x).sum() for x in torch.rand(3, 3))
loss.backward()
