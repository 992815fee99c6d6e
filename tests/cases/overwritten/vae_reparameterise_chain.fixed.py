"""The reparameterisation trick written as a chain of in-place methods."""
# kind: saved-modified
# compare: vae.mu.weight; vae.mu.bias; vae.logvar.weight; vae.logvar.bias; vae.dec.weight; vae.dec.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.logvar, self.dec = nn.Linear(5, 2), nn.Linear(5, 2), nn.Linear(2, 5)
    def reparameterize(self, mu, logvar):
        std = logvar.mul(0.5).exp_()
        eps = torch.randn_like(std)
        return std.mul(eps).add_(mu)
    def forward(self, x):
        mu, logvar = self.mu(x), self.logvar(x)
        return self.dec(self.reparameterize(mu, logvar)), mu, logvar
vae = VAE()
opt = torch.optim.Adam(vae.parameters(), lr=0.02)
data = torch.rand(3, 4, 5)

# %% check
for x in data:
    recon, mu, logvar = vae(x)
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    loss = F.binary_cross_entropy_with_logits(recon, x, reduction="sum") + kld
    opt.zero_grad()
    loss.backward()
    opt.step()
