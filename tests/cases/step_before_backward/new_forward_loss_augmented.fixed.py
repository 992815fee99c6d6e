# kind: saved-modified
# compare: trunk[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,4)); pi = nn.Linear(4,2); v = nn.Linear(4,1); x = torch.randn(6,3)
o1 = torch.optim.SGD([*trunk.parameters(), *pi.parameters()], .1); o2 = torch.optim.SGD([*trunk.parameters(), *v.parameters()], .1)
# %% check
for i in range(5):
    h = trunk(x)
    l1 = pi(h).pow(2).mean()
    l2 = (v(h) - 1).pow(2).mean()
    if i >= 2:
        l2 = l2 + 0.5 * v.weight.abs().sum()
    o1.zero_grad()
    l1.backward(retain_graph=True)
    o1.step()
    l2 = (v(trunk(x)) - 1).pow(2).mean() + (i >= 2) * 0.5 * v.weight.abs().sum()
    o2.zero_grad()
    l2.backward()
    o2.step()
