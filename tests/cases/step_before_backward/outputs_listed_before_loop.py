# kind: saved-modified
# rewrite: no fix
# set: aimed at the rules
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,1)); opt = torch.optim.SGD(net.parameters(), .1); X = torch.randn(4,5,3); Y = torch.randn(4,5,1)
# %% check
outs = [net(x) for x in X]  # <- saves
for i in range(4):
    loss = F.mse_loss(outs[i], Y[i])
    opt.zero_grad()
    loss.backward()
    opt.step()  # <- writes
