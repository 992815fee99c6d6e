"""A physics-informed loss builds its residual in the derivative that the energy term has saved."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
t = torch.linspace(0, 1, 7).unsqueeze(1).requires_grad_()

# %% check
u = net(t)
(du,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
energy = (du ** 2).mean()  # <- saves
residual = du
residual += 2 * u  # <- writes
loss = residual.abs().mean() + 0.1 * energy
loss.backward()
