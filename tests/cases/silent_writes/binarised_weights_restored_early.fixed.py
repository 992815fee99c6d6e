"""A layer is binarised through .data for the forward pass and restored before backward."""
# kind: silent-write
# compare: first.weight.grad; second.weight.grad; loss; second.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

first, second = nn.Linear(3, 4), nn.Linear(4, 2)
x, y = torch.randn(6, 3), torch.randn(6, 2)

# %% check
latent = second.weight.data.clone()
second.weight.data = latent.sign()
loss = F.mse_loss(second(first(x).tanh()), y)
loss.backward()
second.weight.data.copy_(latent)
