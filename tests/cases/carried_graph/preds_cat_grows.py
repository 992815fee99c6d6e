# kind: graph-reused
# rewrite: no fix
# set: aimed at the rules
# compare: model.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Linear(4,1); opt = torch.optim.SGD(model.parameters(), 0.1)
data = [(torch.randn(8,4), torch.randn(8,1)) for _ in range(3)]
# %% check
preds, targets = torch.empty(0,1), torch.empty(0,1)
for epoch in range(4):
    for x, y in data:
        preds = torch.cat([preds, model(x)])  # <- saves
        targets = torch.cat([targets, y])
    loss = F.mse_loss(preds, targets)
    opt.zero_grad()
    loss.backward()
    opt.step()
