# kind: view-write
# compare: net.weight.grad; pre.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
pre, net, x = nn.Linear(4, 4), nn.Linear(2, 2), torch.randn(3, 4)
def couple(h):
    a, b = h.chunk(2, dim=1)
    b = b * net(a).exp()
    return torch.cat([a, b], 1)
# %% check
couple(pre(x)).pow(2).sum().backward()
