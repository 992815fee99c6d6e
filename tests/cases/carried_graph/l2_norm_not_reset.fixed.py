# kind: graph-reused
# compare: model.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Linear(4,1); opt = torch.optim.SGD(model.parameters(), 0.1)
x, y = torch.randn(8,4), torch.randn(8,1)
# %% check
l2 = torch.tensor(0.)
for epoch in range(6):
    l2 = torch.tensor(0.)
    for p in model.parameters():
        l2 = l2 + p.pow(2).sum()
    loss = F.mse_loss(model(x), y) + 0.1 * l2.sqrt()
    opt.zero_grad()
    loss.backward()
    opt.step()
