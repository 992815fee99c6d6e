"""Features looked up before the loop; the index variable is then reused for validation."""
# kind: graph-reused
# rewrite: choice
# compare: table.weight; head.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

table, head = nn.Embedding(12, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*table.parameters(), *head.parameters()], lr=0.1)
labels = torch.randn(12, 1)

# %% check
ids = torch.arange(0, 6)
train_x = table(ids)  # <- saves
train_y = labels[ids]
ids = torch.arange(6, 12)
val_y = labels[ids]
for step in range(4):
    loss = F.mse_loss(head(train_x), train_y)
    opt.zero_grad()
    loss.backward()
    opt.step()
