"""The written tensor is also held by a functools.partial that is called afterwards."""
# kind: saved-modified
# compare: net.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from functools import partial
net = nn.Linear(3, 4)
x, price, demand = torch.randn(6, 3), torch.rand(6, 4), torch.rand(6, 4)

def shortfall(stock, need):
    return F.softplus(need - stock).mean()

# %% check
order = net(x).exp().clone()
penalty = partial(shortfall, order)
order[:, 0] *= 0.25
order += 0.5
loss = (order * price).mean() + 3 * penalty(demand)
loss.backward()
