# kind: silent-write
# rewrite: fix
# verify: verified
# set: aimed at the rules
# compare: w.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class NpMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(np.sin(ctx.x))
    @staticmethod
    def backward(ctx, g):
        return g * torch.from_numpy(np.cos(ctx.x))
w = torch.randn(4, requires_grad=True)
# %% check
h = w * 2
for i in range(2):
    h += NpMul.apply(h)  # <- saves, writes
h.sum().backward()
