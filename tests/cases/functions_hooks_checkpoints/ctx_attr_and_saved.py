# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: w.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, s):
        ctx.s = s
        return x * s
    @staticmethod
    def backward(ctx, g):
        return g * ctx.s, None
w, s = torch.randn(4, requires_grad=True), torch.ones(4)
# %% check
h = w
for t in range(3):
    s += 0.5  # <- writes
    h = Scale.apply(h, s).tanh() * s  # <- saves
h.sum().backward()
