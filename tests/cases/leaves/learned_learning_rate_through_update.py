"""A step by the parameter's own gradient, through which the learning rate is trained."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: log_lr

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

log_lr = torch.tensor(-2.0, requires_grad=True)
hyper_opt = torch.optim.SGD([log_lr], lr=0.5)
x, xv, truth = torch.randn(8, 3), torch.randn(8, 3), torch.randn(3)

# %% check
for outer in range(3):
    w = torch.zeros(3, requires_grad=True)
    for inner in range(2):
        (g,) = torch.autograd.grad(F.mse_loss(x @ w, x @ truth), w, create_graph=True)
        w -= log_lr.exp() * g  # <- writes
    hyper_opt.zero_grad()
    F.mse_loss(xv @ w, xv @ truth).backward()
    hyper_opt.step()
