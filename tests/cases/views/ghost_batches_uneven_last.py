"""Ghost batch centring by chunks; the last batch is smaller."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: model.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
X, Y = torch.randn(26, 4), torch.randn(26, 1)

# %% check
for x, y in zip(X.split(16), Y.split(16)):
    h = model(x)
    for part in h.chunk(4):
        part -= part.mean(0)  # <- writes
    loss = F.mse_loss(h, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
