"""The generator is skipped on odd steps by continue, so the critic's step cannot simply move last."""
# kind: saved-modified
# compare: G[0].weight; D[0].weight; D[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

G, D = mlp(2, 3), mlp(3, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), lr=0.3), torch.optim.SGD(D.parameters(), lr=0.3)
reals, zs = torch.randn(5, 8, 3) + 1, torch.randn(5, 8, 2)

# %% check
for i, (real, z) in enumerate(zip(reals, zs)):
    fake = G(z)
    g_loss = -D(fake).mean()
    d_loss = D(fake.detach()).mean() - D(real).mean()
    opt_g.zero_grad()
    g_loss.backward()
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()
    if i % 2:
        continue
    opt_g.step()
