# kind: saved-modified
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,2)); opt = torch.optim.SGD(net.parameters(), .1); xs, xt = torch.randn(2,5,3); y = torch.randn(5,2)
# %% check
for epoch in range(3):
    src = F.mse_loss(net(xs), y)
    tgt = net(xt).pow(2).mean()
    opt.zero_grad()
    for loss in (src, tgt):
        loss.backward()
    opt.step()
