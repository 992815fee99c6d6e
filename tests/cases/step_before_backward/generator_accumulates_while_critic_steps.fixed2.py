"""The generator accumulates over two batches; no zero_grad may be added or moved for it."""
# kind: saved-modified
# compare: G[0].weight; D[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

G, D = mlp(2, 3), mlp(3, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), lr=0.4), torch.optim.SGD(D.parameters(), lr=0.4)
reals, zs = torch.randn(4, 8, 3) + 1, torch.randn(4, 8, 2)

# %% check
for i in range(4):
    fake = G(zs[i])
    g_loss = F.softplus(-D(fake)).mean() / 2
    g_loss.backward()
    opt_d.zero_grad()
    (F.softplus(D(fake.detach())) + F.softplus(-D(reals[i]))).mean().backward()
    opt_d.step()
    if i % 2 == 1:
        opt_g.step()
        opt_g.zero_grad()
