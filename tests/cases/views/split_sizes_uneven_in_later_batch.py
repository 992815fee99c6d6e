"""Groups from split are centred in place and the whole is read; the last group is shorter later on."""
# kind: view-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.2)
data = [(torch.randn(n, 3), torch.randn(n, 2)) for n in (6, 8, 5)]

# %% check
for x, y in data:
    scores = net(x)
    for group in scores.split(3):
        group -= group.mean(0)  # <- writes
    loss = F.mse_loss(scores, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
