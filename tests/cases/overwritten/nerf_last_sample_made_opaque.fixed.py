"""A tiny volume renderer makes the last sample of each ray opaque."""
# kind: saved-modified
# compare: field[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

field = mlp(3, 4)
points, pixels = torch.randn(5, 6, 3), torch.rand(5, 3)

def render(raw, delta=0.3):
    rgb = raw[..., :3].sigmoid()
    clear = torch.exp(-F.softplus(raw[..., 3]) * delta).clone()
    clear[:, -1] = 0.0
    reach = torch.cumprod(F.pad(clear[:, :-1], (1, 0), value=1.0), 1)
    return (((1 - clear) * reach)[..., None] * rgb).sum(1)

# %% check
loss = F.mse_loss(render(field(points)), pixels)
loss.backward()
