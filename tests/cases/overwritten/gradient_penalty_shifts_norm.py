"""A gradient penalty subtracts one from the gradient norm in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: critic[0].weight.grad; penalty

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 1))
real, fake = torch.randn(6, 3), torch.randn(6, 3)

# %% check
mixed = torch.lerp(real, fake, torch.rand(6, 1)).requires_grad_()
(slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
length = slope.norm(dim=1)  # <- saves
length -= 1  # <- writes
penalty = length.square().mean()
penalty.backward()
