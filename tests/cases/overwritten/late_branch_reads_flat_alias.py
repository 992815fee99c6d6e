"""A penalty that starts after warm-up reads the written tensor through an older view."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.2)
x, y, prior = torch.randn(5, 3), torch.randn(5, 4), torch.randn(4)

# %% check
for epoch in range(4):
    gates = torch.sigmoid(net(x))  # <- saves
    flat = gates.view(-1)
    gates += prior  # <- writes
    loss = F.mse_loss(gates, y)
    if epoch >= 2:
        loss = loss + flat.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
