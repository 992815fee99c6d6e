# kind: saved-modified
# rewrite: no fix
# set: aimed at the rules
# compare: G[0].weight; D[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint
G = nn.Sequential(nn.Linear(2,4), nn.Tanh(), nn.Linear(4,3)); D = nn.Sequential(nn.Linear(3,4), nn.ReLU(), nn.Linear(4,1))
oG = torch.optim.SGD(G.parameters(), .1); oD = torch.optim.SGD(D.parameters(), .1)
real = torch.randn(8,3); zs = torch.randn(5,8,2)
# %% check
for i in range(5):
    fake = checkpoint(G[1:], G[0](zs[i]), use_reentrant=True)
    g_loss = -D(fake).mean()  # <- saves
    d_loss = D(fake.detach()).mean() - D(real).mean()
    oD.zero_grad()
    d_loss.backward()
    oD.step()  # <- writes
    oG.zero_grad()
    g_loss.backward()
    oG.step()
