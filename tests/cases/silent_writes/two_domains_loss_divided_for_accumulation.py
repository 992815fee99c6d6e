"""An eval-mode and a train-mode pass through batch norm; the sum is divided for accumulation."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: model[0].weight.grad; model[1].weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
xa, xb, y = torch.randn(8, 4), torch.randn(8, 4) + 2, torch.randint(0, 2, (8,))
accumulation_steps = 4

# %% check
model.eval()
adv_loss = F.cross_entropy(model(xa), y)  # <- saves
model.train()
clean_loss = F.cross_entropy(model(xb), y)  # <- writes
loss = adv_loss + clean_loss
loss /= accumulation_steps
loss.backward()
