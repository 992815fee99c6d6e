"""A beginner's loop in the order step, zero_grad, backward."""
# kind: saved-modified
# rewrite: fix
# verify: no reference
# compare: model[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4)

# %% check
for step in range(5):
    loss = F.mse_loss(model(x), x[:, :1])  # <- saves
    opt.step()  # <- writes
    opt.zero_grad()
    loss.backward()
