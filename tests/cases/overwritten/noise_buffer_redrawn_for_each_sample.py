"""One noise buffer is redrawn for each Monte Carlo sample and is also read under another name."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: mu.grad; log_sigma.grad; eps; torch.rand(2)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

mu = torch.zeros(3, requires_grad=True)
log_sigma = torch.zeros(3, requires_grad=True)
eps = torch.empty(3)
first_two = eps[:2]
x, y = torch.randn(6, 3), torch.randn(6)

# %% check
loss = 0
for sample in range(4):
    eps.uniform_(-1, 1)  # <- writes
    w = mu + log_sigma.exp() * eps  # <- saves
    loss = loss + F.mse_loss(x @ w + first_two.sum(), y)
loss.backward()
