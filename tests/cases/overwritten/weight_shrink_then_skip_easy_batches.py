"""Weights are shrunk on every batch; easy batches skip the backward pass."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
xs = torch.randn(60, 8, 4)

# %% check
for x in xs:
    loss = F.mse_loss(model(x), x[:, :1])  # <- saves
    with torch.no_grad():
        model[2].weight.mul_(0.99)  # <- writes
    if loss.item() < 0.02:
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
