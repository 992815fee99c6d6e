"""A custom cube Function keeps its input as a ctx attribute, and a residual += changes that input."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: w.grad; loss; h

# %% setup
import torch
torch.manual_seed(0)

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.inp = t
        return t ** 3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.inp ** 2 * g

x = torch.randn(6, 3)
w = (0.4 * torch.randn(3, 2)).requires_grad_()

# %% check
h = x @ w
bump = Cube.apply(h)  # <- saves
h += 0.5 * bump  # <- writes
loss = h.pow(2).mean()
loss.backward()
