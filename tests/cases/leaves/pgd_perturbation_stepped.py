"""A PGD attack steps and clips its perturbation outside no_grad."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: delta

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).requires_grad_(False)
x, y = torch.rand(4, 5), torch.tensor([0, 2, 1, 1])
eps, alpha = 0.25, 0.1

# %% check
delta = torch.zeros_like(x, requires_grad=True)
for _ in range(4):
    loss = F.cross_entropy(model(x + delta), y)
    loss.backward()
    delta += alpha * delta.grad.sign()  # <- writes
    delta.clamp_(-eps, eps)  # <- writes
    delta.grad.zero_()
