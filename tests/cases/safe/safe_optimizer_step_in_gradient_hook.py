"""Every parameter is updated from a hook, in the middle of the backward pass."""
# kind: safe
# compare: net[0].weight; net[2].weight

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

def descend(p):
    with torch.no_grad():
        p.sub_(p.grad, alpha=0.1)
    p.grad = None

# %% check
for p in net.parameters():
    p.register_post_accumulate_grad_hook(descend)
for x in torch.randn(3, 5, 3):
    (net(x) - 1).pow(2).mean().backward()
