"""A straight-through rounding Function works in place and says so with mark_dirty."""
# kind: safe
# compare: net.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class RoundInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.round_()

    @staticmethod
    def backward(ctx, grad):
        return grad.clone().clamp_(-1, 1)

net = nn.Linear(3, 4)

# %% check
codes = RoundInPlace.apply(4 * net(torch.randn(5, 3)))
loss = (codes - 0.5).pow(2).mean()
loss.backward()
