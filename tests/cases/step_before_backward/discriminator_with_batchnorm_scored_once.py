"""A discriminator with batch norm scores the fakes once for both losses."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: G.weight; G.bias; D[0].weight; D[1].weight; D[1].bias; D[3].weight; D[3].bias; D[1].running_mean

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

G = nn.Linear(2, 3)
D = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
opt_g, opt_d = torch.optim.SGD(G.parameters(), lr=0.2), torch.optim.SGD(D.parameters(), lr=0.2)
real = torch.randn(6, 3) + 1

# %% check
for it in range(3):
    both = torch.cat([real, G(torch.randn(6, 2))])
    score = D(both)  # <- saves
    d_loss = F.softplus(-score[:6]).mean() + F.softplus(score[6:]).mean()
    opt_d.zero_grad()
    d_loss.backward(retain_graph=True)
    opt_d.step()  # <- writes
    opt_g.zero_grad()
    F.softplus(-score[6:]).mean().backward()
    opt_g.step()
