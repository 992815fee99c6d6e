# kind: saved-modified
# rewrite: fix
# verify: verified
# set: aimed at the rules
# compare: aux.weight; actor.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
actor = nn.Linear(3,2); aux = nn.Linear(2,3)
critic = nn.Sequential(nn.Linear(2,4), nn.Tanh(), nn.Linear(4,1))
oa = torch.optim.SGD(actor.parameters(), .1); oc = torch.optim.SGD(critic.parameters(), .1); ox = torch.optim.SGD(aux.parameters(), .1)
x = torch.randn(8,3); r = torch.randn(8,1)
# %% check
for epoch in range(150):
    a = actor(x)
    lc = F.mse_loss(critic(a.detach()), r)
    la = -critic(a).mean()  # <- saves
    if epoch >= 120:
        la = la + F.mse_loss(aux(a), x)
    oc.zero_grad()
    lc.backward()
    oc.step()  # <- writes
    oa.zero_grad()
    ox.zero_grad()
    la.backward()
    oa.step()
    ox.step()
