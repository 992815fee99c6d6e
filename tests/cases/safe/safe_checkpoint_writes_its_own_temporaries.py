"""Both kinds of checkpoint recompute a block that writes only to tensors it made itself."""
# kind: safe
# compare: inner.weight.grad; x.grad

# %% setup
import torch
import torch.nn as nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)

inner = nn.Linear(4, 4)
x = torch.randn(3, 4, requires_grad=True)

def block(h):
    out = inner(h)
    out += h
    return out.relu_()

# %% check
h = checkpoint(block, x, use_reentrant=True)
h = checkpoint(block, h, use_reentrant=False)
h.pow(2).mean().backward()
