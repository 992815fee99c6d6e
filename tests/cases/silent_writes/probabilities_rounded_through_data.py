"""Sigmoid outputs are rounded through .data to compute the accuracy."""
# kind: silent-write
# rewrite: fix
# verify: verified
# set: first blind set
# compare: clf.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

clf = nn.Linear(4, 1)
x, y = torch.randn(10, 4), torch.randint(0, 2, (10, 1)).float()

def accuracy(p, y):
    return (p.data.round_() == y).float().mean().item()  # <- writes

# %% check
p = torch.sigmoid(clf(x))  # <- saves
loss = F.mse_loss(p, y)  # <- saves
acc = accuracy(p, y)
loss.backward()
