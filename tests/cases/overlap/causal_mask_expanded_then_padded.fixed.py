"""A causal mask is expanded over the batch, and each sample's padding is added to it."""
# kind: overlap-write
# compare: proj.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

proj = nn.Linear(4, 4)
x = torch.randn(3, 5, 4)
pad = torch.arange(5) >= torch.tensor([5, 3, 2])[:, None]

def attention_bias(pad):
    n, t = pad.shape
    bias = torch.full((t, t), -1e4).triu(1).repeat(n, 1, 1)
    bias += pad[:, None, :] * -1e4
    return bias

# %% check
weights = (proj(x) @ x.mT + attention_bias(pad)).softmax(-1)
loss = (weights @ x).pow(2).mean()
loss.backward()
