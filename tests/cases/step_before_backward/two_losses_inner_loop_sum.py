# kind: saved-modified
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,2)); opt = torch.optim.SGD(net.parameters(), .1); X = torch.randn(3,5,3)
# %% check
for epoch in range(3):
    l1, l2 = 0, 0
    for x in X:
        out = net(x)  # <- saves
        l1 = l1 + out[:,0].pow(2).mean()
        l2 = l2 + (out[:,1]-1).pow(2).mean()
    opt.zero_grad()
    l1.backward(retain_graph=True)
    opt.step()  # <- writes
    opt.zero_grad()
    l2.backward()
    opt.step()
