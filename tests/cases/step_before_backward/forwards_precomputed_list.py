# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,1)); opt = torch.optim.SGD(net.parameters(), .1); X = torch.randn(4,5,3); Y = torch.randn(4,5,1)
# %% check
losses = []
for x, y in zip(X, Y):
    losses.append(F.mse_loss(net(x), y))  # <- saves
for loss in losses:
    opt.zero_grad()
    loss.backward()
    opt.step()  # <- writes
