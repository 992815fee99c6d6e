"""A GAN with a scheduler after the discriminator's step and dropout-free nets."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: D[0].weight; G.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

G = nn.Linear(3, 2)
D = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt_g, opt_d = torch.optim.SGD(G.parameters(), lr=0.1), torch.optim.SGD(D.parameters(), lr=0.1)
sched = torch.optim.lr_scheduler.ExponentialLR(opt_d, 0.9)
real = torch.randn(16, 2) + 2

# %% check
for step in range(4):
    fake = G(torch.randn(16, 3))
    d_loss = F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean()
    g_loss = F.softplus(-D(fake)).mean()  # <- saves
    g_loss *= 0.5
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()  # <- writes
    sched.step()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
