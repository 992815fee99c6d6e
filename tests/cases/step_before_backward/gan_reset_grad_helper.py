"""GAN whose gradients are cleared by a reset_grad() helper."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: D[0].weight; G[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

G = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
D = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt_g = torch.optim.SGD(G.parameters(), lr=0.1)
opt_d = torch.optim.SGD(D.parameters(), lr=0.1)
real = torch.randn(16, 2) + 2

def reset_grad():
    opt_d.zero_grad()
    opt_g.zero_grad()

# %% check
for step in range(4):
    fake = G(torch.randn(16, 3))
    fake_score = D(fake)  # <- saves
    d_loss = F.softplus(-D(real)).mean() + F.softplus(fake_score).mean()
    g_loss = F.softplus(-fake_score).mean()
    reset_grad()
    d_loss.backward(retain_graph=True)
    opt_d.step()  # <- writes
    reset_grad()
    g_loss.backward()
    opt_g.step()
