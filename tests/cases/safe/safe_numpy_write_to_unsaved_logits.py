"""Logits are edited through NumPy before backward, but the softmax saved its output instead."""
# kind: safe
# compare: net.weight.grad; logits

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(4, 3)
x, y = torch.randn(6, 4), torch.randint(0, 3, (6,))

# %% check
logits = net(x)
loss = F.cross_entropy(logits, y)
table = logits.detach().numpy()
table -= table.max(axis=1, keepdims=True)
loss.backward()
