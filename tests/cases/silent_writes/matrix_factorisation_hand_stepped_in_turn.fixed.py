"""Two factors get their gradients one after the other, with a .data step between."""
# kind: silent-write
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
    loss = (U @ V.T - ratings).pow(2).mean()
    gU, = torch.autograd.grad(loss, U, retain_graph=True)
    gV, = torch.autograd.grad(loss, V)
    U.data -= 0.2 * gU
    V.data -= 0.2 * gV
