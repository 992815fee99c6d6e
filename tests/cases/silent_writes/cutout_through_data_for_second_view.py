"""Cutout is applied through .data to a batch that the clean pass has already used."""
# kind: silent-write
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 2))
imgs, y = torch.randn(4, 1, 6, 6), torch.tensor([0, 1, 1, 0])

# %% check
clean = net(imgs)  # <- saves
imgs.data[:, :, 1:4, 1:4] = 0  # <- writes
cut = net(imgs)
loss = F.cross_entropy(clean, y) + F.mse_loss(cut, clean)
loss.backward()
