"""Each agent's actor is updated from a joint action that was computed once."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: actors[0][0].weight; actors[0][0].bias; actors[0][2].weight; actors[0][2].bias; actors[1][0].weight; actors[1][0].bias; actors[1][2].weight; actors[1][2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

actors = nn.ModuleList(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2))
critics = [nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1)).requires_grad_(False) for _ in range(2)]
opts = [torch.optim.SGD(a.parameters(), lr=0.5) for a in actors]
obs = torch.randn(8, 3)

# %% check
for update in range(3):
    joint = torch.cat([actor(obs) for actor in actors], dim=1)  # <- saves
    for i in range(2):
        loss = -critics[i](torch.cat([obs, joint], dim=1)).mean()
        opts[i].zero_grad()
        loss.backward(retain_graph=True)
        opts[i].step()  # <- writes
