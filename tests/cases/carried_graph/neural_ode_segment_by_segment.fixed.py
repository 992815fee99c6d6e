"""A neural ODE is fitted segment by segment, each starting where the last ended."""
# kind: graph-reused
# compare: field[0].weight; field[0].bias; field[2].weight; field[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

field = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))
opt = torch.optim.RMSprop(field.parameters(), lr=0.01)
observed = torch.randn(4, 2)

# %% check
y = torch.tensor([1.0, 0.0])
for target in observed:
    for _ in range(3):
        y = y + 0.1 * field(y)
    loss = F.smooth_l1_loss(y, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    y = y.detach()
