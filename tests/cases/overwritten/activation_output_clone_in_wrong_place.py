"""An activation saves its output; the clone was put on the reader, where it does not help."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: scale.grad; first.grad; second.grad; h

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
scale = torch.linspace(-1, 1, 6).requires_grad_()
first = torch.full((3,), 0.5, requires_grad=True)
second = torch.full((3,), 1.5, requires_grad=True)
chosen = torch.tensor([True, False, False, True, True, False])


def weigh(values, weights):
    return weights * values[chosen]


# %% check
h = torch.tanh(scale * 2)  # <- saves
h[chosen] = weigh(h.clone(), first)  # <- writes
h[chosen] = torch.tanh(h[chosen])  # <- writes
h[chosen] = weigh(h, second)  # <- writes
h.mean().backward()
