"""A forward hook keeps an activation in a closure; it is scaled in place and read through the closure."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: loss; net[0].weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def tap(module):
    store = {}
    module.register_forward_hook(lambda m, i, o: store.update(out=o))
    return lambda: store["out"]

net = nn.Sequential(nn.Linear(4, 5), nn.Sigmoid())
latest = tap(net)
x = torch.randn(6, 4)

# %% check
h = net(x)  # <- saves
h -= 0.5  # <- writes
loss = h.pow(2).mean() + latest().abs().mean()
loss.backward()
