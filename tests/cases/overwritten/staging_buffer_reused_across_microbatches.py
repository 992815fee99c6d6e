"""Micro-batches copied into one preallocated input tensor, with a single backward at the end."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net[0].weight.grad; net[2].weight.grad; total

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(7, 10), nn.GELU(), nn.Linear(10, 1))
features, targets = torch.randn(12, 7), torch.randn(12, 1)
MICRO = 4
staging = torch.empty(MICRO, 7)      # allocated once, filled for each micro-batch

# %% check
total = 0
for i in range(0, len(features), MICRO):
    staging.copy_(features[i:i + MICRO])  # <- writes
    out = net(staging)  # <- saves
    total = total + F.smooth_l1_loss(
        out, targets[i:i + MICRO], reduction="sum")
total = total / len(features)
total.backward()
