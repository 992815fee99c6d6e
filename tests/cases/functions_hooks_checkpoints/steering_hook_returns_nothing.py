"""A forward hook steers a Tanh's output in place and returns None."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: model[0].weight.grad; direction.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

model = mlp(4, 2)
direction = nn.Parameter(torch.randn(6))
x, y = torch.randn(5, 4), torch.randint(0, 2, (5,))

def steer(module, inputs, output):
    output += 0.7 * direction  # <- writes

handle = model[1].register_forward_hook(steer)

# %% check
loss = F.cross_entropy(model(x), y)  # <- saves
loss.backward()
