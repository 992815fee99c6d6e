"""Two task losses come from one forward pass, and a foreach optimizer steps after each."""
# kind: saved-modified
# rewrite: fix
# verify: no reference
# compare: trunk[0].weight; trunk[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

trunk = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
opt = torch.optim.SGD(trunk.parameters(), lr=0.3, foreach=True)
x, age, income = torch.randn(8, 4), torch.randn(8), torch.randn(8)

# %% check
out = trunk(x)  # <- saves
age_loss = F.mse_loss(out[:, 0], age)
income_loss = F.mse_loss(out[:, 1], income)
age_loss.backward(retain_graph=True)
opt.step()  # <- writes
opt.zero_grad()
income_loss.backward()
opt.step()
