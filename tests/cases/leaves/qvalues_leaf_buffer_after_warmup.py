# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: net.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Linear(3,2); opt = torch.optim.SGD(net.parameters(), .1); s = torch.randn(4,3); y = torch.randn(4)
# %% check
for it in range(4):
    loss = F.mse_loss(net(s)[:,0], y)
    if it >= 1:
        q = torch.zeros(4, requires_grad=True)
        for i in range(4):
            q[i] = net(s[i]).max()  # <- writes
        loss = loss + q.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
