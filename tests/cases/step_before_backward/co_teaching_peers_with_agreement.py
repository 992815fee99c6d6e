"""Two peer classifiers share an agreement term, and each has its own optimizer."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net_a[0].weight; net_b[0].weight; net_a[2].weight; net_b[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

net_a, net_b = mlp(4, 3), mlp(4, 3)
opt_a = torch.optim.SGD(net_a.parameters(), lr=0.3)
opt_b = torch.optim.SGD(net_b.parameters(), lr=0.3)
data = [(torch.randn(8, 4), torch.randint(0, 3, (8,))) for _ in range(3)]

# %% check
for x, y in data:
    za = net_a(x)  # <- saves
    zb = net_b(x)
    loss_a = F.cross_entropy(za, y) + F.mse_loss(za, zb)
    loss_b = F.cross_entropy(zb, y) + F.mse_loss(zb, za)
    opt_a.zero_grad()
    loss_a.backward(retain_graph=True)
    opt_a.step()  # <- writes
    opt_b.zero_grad()
    loss_b.backward()
    opt_b.step()
