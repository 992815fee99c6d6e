"""A non-reentrant checkpoint closes over a drop mask that is redrawn before recomputation."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: layer.weight.grad; x.grad; loss

# %% setup
import torch
import torch.nn as nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)

layer = nn.Linear(4, 4)
x = torch.randn(3, 4, requires_grad=True)
keep = torch.tensor([1.0, 0.0, 1.0, 1.0])

def block(h):
    return torch.tanh(layer(h * keep))  # <- saves

# %% check
out = checkpoint(block, x, use_reentrant=False)
loss = out.pow(2).sum()
keep.copy_(keep.roll(1))  # <- writes
loss.backward()
