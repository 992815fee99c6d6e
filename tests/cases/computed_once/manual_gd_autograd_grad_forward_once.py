# kind: graph-reused
# rewrite: choice
# set: aimed at the rules
# compare: w
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
x, y = torch.randn(8,3), torch.randn(8); w = torch.zeros(3, requires_grad=True)
# %% check
loss = F.mse_loss(x @ w, y)  # <- saves
for i in range(5):
    g, = torch.autograd.grad(loss, w)
    with torch.no_grad():
        w -= 0.1 * g
