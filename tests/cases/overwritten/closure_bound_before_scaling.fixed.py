"""A partial holds the tensor and is called after the write."""
# kind: saved-modified
# compare: net.weight; net.bias; torch.tensor(log)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import functools
net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.05)
x, y = torch.randn(6, 3), torch.rand(6, 2) * 3

# %% check
log = []
for step in range(3):
    rate = net(x).exp().clone()
    error_against = functools.partial(F.l1_loss, rate)
    rate *= 2.5
    loss = error_against(y) + 0.1 * rate.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    log.append(loss.item())
