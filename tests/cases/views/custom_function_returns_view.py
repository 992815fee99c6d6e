"""Gradient reversal that returns a view, followed by an in-place shift."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: backbone.weight.grad; critic.weight.grad; loss

# %% setup
import torch
from torch import nn
torch.manual_seed(0)

class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return t.view(t.shape)

    @staticmethod
    def backward(ctx, g):
        return -g

backbone, critic = nn.Linear(3, 4), nn.Linear(4, 1)
x, domain_mean = torch.randn(6, 3), torch.randn(4)

# %% check
flipped = Flip.apply(backbone(x))
flipped -= domain_mean  # <- writes
loss = nn.functional.softplus(critic(flipped)).mean()
loss.backward()
