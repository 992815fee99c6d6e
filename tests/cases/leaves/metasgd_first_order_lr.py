# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: lr
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
w0 = torch.randn(3); lr = torch.full((3,), 0.1, requires_grad=True); meta = torch.optim.SGD([lr], 0.01)
x, y = torch.randn(8,3), torch.randn(8); xq, yq = torch.randn(8,3), torch.randn(8)
# %% check
for it in range(4):
    w = w0.clone().requires_grad_()
    g, = torch.autograd.grad(F.mse_loss(x @ w, y), w)
    w -= lr * g  # <- writes
    meta.zero_grad()
    F.mse_loss(xq @ w, yq).backward()
    meta.step()
