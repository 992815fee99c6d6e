"""Input gradients are taken for every class from one forward pass."""
# kind: graph-reused
# compare: torch.stack(maps)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

model = mlp(6, 3).eval()
sample = torch.randn(1, 6, requires_grad=True)

# %% check
scores = model(sample)
maps = [torch.autograd.grad(scores[0, c], sample, retain_graph=True)[0].abs() for c in range(3)]
