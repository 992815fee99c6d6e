"""A learnable scale computed before a loop that accumulates over four batches."""
# kind: graph-reused
# rewrite: choice
# compare: log_scale; model.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Linear(4, 1)
log_scale = nn.Parameter(torch.zeros(()))
opt = torch.optim.SGD([*model.parameters(), log_scale], lr=0.1)
batches = [(x, 3 * x[:, :1]) for x in torch.randn(16, 8, 4)]

# %% check
scale = log_scale.exp()  # <- saves
for i, (x, y) in enumerate(batches):
    loss = F.mse_loss(scale * model(x), y) / 4
    loss.backward()
    if (i + 1) % 4 == 0:
        opt.step()
        opt.zero_grad()
