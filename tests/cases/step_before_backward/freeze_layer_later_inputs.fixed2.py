# kind: saved-modified
# compare: actor[2].weight; critic[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,2))
critic = nn.Sequential(nn.Linear(2,4), nn.Tanh(), nn.Linear(4,1))
oa = torch.optim.SGD(actor.parameters(), .1); oc = torch.optim.SGD(critic.parameters(), .1)
x = torch.randn(8,3); r = torch.randn(8,1)
# %% check
for epoch in range(6):
    if epoch == 3:
        for p in actor[0].parameters():
            p.requires_grad = False
    a = actor(x)
    lc = F.mse_loss(critic(a.detach()), r)
    oc.zero_grad()
    lc.backward()
    oc.step()
    la = -critic(a).mean()
    oa.zero_grad()
    la.backward()
    oa.step()
