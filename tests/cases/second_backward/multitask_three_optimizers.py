"""Shared trunk and two heads, each part with its own optimizer."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: trunk[0].weight; head_a.weight; head_b.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
head_a, head_b = nn.Linear(8, 1), nn.Linear(8, 3)
opt_trunk = torch.optim.SGD(trunk.parameters(), lr=0.1)
opt_a = torch.optim.SGD(head_a.parameters(), lr=0.1)
opt_b = torch.optim.SGD(head_b.parameters(), lr=0.1)
x, ya, yb = torch.randn(16, 4), torch.randn(16, 1), torch.randint(0, 3, (16,))

# %% check
for step in range(3):
    opt_trunk.zero_grad()
    opt_a.zero_grad()
    opt_b.zero_grad()
    features = trunk(x)  # <- saves
    loss_a = F.mse_loss(head_a(features), ya)
    loss_b = F.cross_entropy(head_b(features), yb)
    loss_a.backward()
    opt_a.step()
    loss_b.backward()
    opt_b.step()
    opt_trunk.step()
