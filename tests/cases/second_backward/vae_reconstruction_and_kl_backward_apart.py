"""A VAE calls backward on its two terms separately; encoder and decoder have an optimizer each."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: enc[0].weight; dec[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

enc, dec = mlp(5, 4), mlp(2, 5)
opts = [torch.optim.SGD(m.parameters(), lr=0.2) for m in (enc, dec)]
data = torch.randn(3, 8, 5)

# %% check
for x in data:
    for o in opts:
        o.zero_grad()
    mu, logvar = enc(x).chunk(2, dim=1)  # <- saves
    z = mu + torch.randn_like(mu) * (0.5 * logvar).exp()
    recon = F.mse_loss(dec(z), x)
    kl = 0.5 * (mu ** 2 + logvar.exp() - 1 - logvar).mean()
    recon.backward()
    kl.backward()
    for o in opts:
        o.step()
