"""A gradient hook sits on the activation before it is scaled; it reverses the gradient."""
# kind: saved-modified
# compare: body.weight.grad; head.weight.grad; seen[0]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

body, head = nn.Linear(3, 4), nn.Linear(4, 1)
x = torch.randn(5, 3)
seen = []

def reverse(g):
    seen.append(g.clone())
    return -g.clamp(-0.1, 0.1)

# %% check
h = body(x).tanh()
h.register_hook(reverse)
h = h * 3
head(h).pow(2).mean().backward()
