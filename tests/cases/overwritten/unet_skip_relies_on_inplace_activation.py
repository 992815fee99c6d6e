"""A pix2pix-style skip block beside a discriminator with two in-place activations in a row."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: out; disc[0].weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

x = torch.randn(6, 4)

# %% check
class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.LeakyReLU(0.2, True), nn.Linear(4, 4))

    def forward(self, x):
        return torch.cat([x, self.inner(x)], 1)

gen = nn.Sequential(nn.Linear(4, 4), Skip(), nn.Linear(8, 4))
disc = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.LeakyReLU(0.2, True), nn.Linear(5, 1))
F.softplus(-disc(x)).mean().backward()  # <- saves writes
out = gen(x)
