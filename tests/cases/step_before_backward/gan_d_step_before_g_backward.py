"""Toy GAN that computes both losses up front and then updates D and G in turn."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: G[0].weight; G[2].weight; D[0].weight; D[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

G = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
D = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
opt_g = torch.optim.SGD(G.parameters(), lr=0.2)
opt_d = torch.optim.SGD(D.parameters(), lr=0.2)

angles = torch.rand(4, 32) * 6.28
rings = torch.stack([angles.cos(), angles.sin()], dim=-1)   # points on a circle
noise = torch.randn(4, 32, 3)

# %% check
for real, z in zip(rings, noise):
    fake = G(z)
    score_real = D(real)
    score_fake = D(fake)  # <- saves
    d_loss = (F.softplus(-score_real).mean()
              + F.softplus(score_fake).mean())
    g_loss = F.softplus(-score_fake).mean()

    opt_d.zero_grad()
    d_loss.backward(retain_graph=True)   # need the graph again for G
    opt_d.step()  # <- writes

    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
