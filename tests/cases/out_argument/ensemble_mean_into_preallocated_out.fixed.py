"""An ensemble's mean prediction is computed with out= to save an allocation."""
# kind: out-argument
# compare: members[0].weight; members[2].weight; avg

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

members = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
opt = torch.optim.SGD(members.parameters(), lr=0.3)
x, y = torch.randn(6, 3), torch.randn(6, 2)
avg = torch.empty(6, 2)

# %% check
for epoch in range(3):
    avg = torch.mean(torch.stack([m(x) for m in members]), dim=0)
    opt.zero_grad()
    F.mse_loss(avg, y).backward()
    opt.step()
