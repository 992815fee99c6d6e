"""Two factors get their gradients one after the other, with a .data step between."""
# kind: silent-write
# rewrite: fix
# verify: verified
# set: first blind set
# compare: U; V

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

U = torch.randn(5, 2, requires_grad=True)
V = torch.randn(4, 2, requires_grad=True)
ratings = torch.rand(5, 4) * 5

# %% check
for epoch in range(3):
    loss = (U @ V.T - ratings).pow(2).mean()  # <- saves
    gU, = torch.autograd.grad(loss, U, retain_graph=True)
    U.data -= 0.2 * gU  # <- writes
    gV, = torch.autograd.grad(loss, V)
    V.data -= 0.2 * gV
