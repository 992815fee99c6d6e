# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: model.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Linear(4,1); opt = torch.optim.SGD(model.parameters(), 0.1)
x, y = torch.randn(8,4), torch.randn(8,1)
# %% check
for epoch in range(3):
    l1 = torch.tensor(0., requires_grad=True)
    if epoch > 0:
        for p in model.parameters():
            l1 += p.abs().sum()  # <- writes
    loss = F.mse_loss(model(x), y) + 0.1 * l1
    opt.zero_grad()
    loss.backward()
    opt.step()
