"""A gradient hook turns an activation into a relevance map before the tanh that saved it has run backward."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net, head = nn.Linear(3, 4), nn.Linear(4, 1)
x = torch.randn(5, 3)
relevance = []

# %% check
hidden = torch.tanh(net(x))  # <- saves

def record(grad):
    relevance.append(hidden.detach().mul_(grad))  # <- writes

hidden.register_hook(record)
loss = head(hidden).pow(2).mean()
loss.backward()
