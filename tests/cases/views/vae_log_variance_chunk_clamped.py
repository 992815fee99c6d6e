"""A VAE encoder clamps the log-variance half that chunk returned."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: encoder.weight.grad; kl

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

encoder = nn.Linear(5, 4)
x = 3 * torch.randn(6, 5)

# %% check
mean, log_var = encoder(x).chunk(2, dim=1)
log_var.clamp_(-1, 1)  # <- writes
kl = 0.5 * (mean ** 2 + log_var.exp() - log_var - 1).mean()
kl.backward()
