# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: G.weight; D.weight; D2.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
G = nn.Linear(2,3); D = nn.Linear(3,1); D2 = nn.Linear(3,1)
oG = torch.optim.SGD(G.parameters(), .1); oD = torch.optim.SGD(D.parameters(), .1); oD2 = torch.optim.SGD(D2.parameters(), .1)
real = torch.randn(8,3); zs = torch.randn(6,8,2)
# %% check
for i in range(6):
    fake = G(zs[i])  # <- saves
    oD.zero_grad(); oD2.zero_grad()
    d_loss = D(fake).mean() - D(real).mean()
    if i % 4 == 3:
        d_loss = d_loss + D2(fake).mean() - D2(real).mean()
    d_loss.backward()
    oD.step()
    oD2.step()
    oG.zero_grad()
    (-D(fake).mean()).backward()
    oG.step()
