"""A key cache is filled in place while sampling under no_grad, and training recomputes the keys."""
# kind: safe
# compare: qkv.weight.grad; keys

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

qkv = nn.Linear(3, 3)
keys = torch.zeros(4, 3)

# %% check
tokens = [torch.randn(3)]
with torch.no_grad():
    for pos in range(4):
        keys[pos] = qkv(tokens[-1])
        tokens.append((keys[:pos + 1] @ tokens[-1]).softmax(0) @ keys[:pos + 1])
loss = qkv(torch.stack(tokens)).pow(2).mean()
keys.zero_()
loss.backward()
