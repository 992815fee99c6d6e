"""A decoder advances the position ids that its embedding lookup has saved."""
# kind: saved-modified
# compare: positions.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

positions = nn.Embedding(6, 3)
targets = torch.randn(3, 2, 3)

# %% check
step = torch.tensor([0, 2])
loss = 0
for target in targets:
    loss = loss + F.mse_loss(positions(step), target)
    step = step + 1
loss.backward()
