"""Predictions are thresholded in NumPy for a metric, in the memory that the sigmoid saved."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: net.weight.grad; loss; accuracy

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(4, 1)
x, y = torch.randn(10, 4), (torch.rand(10, 1) > 0.5).float()

# %% check
prob = torch.sigmoid(net(x))  # <- saves
loss = (prob - y).pow(2).mean()
hard = prob.detach().numpy()
hard[hard > 0.5] = 1.0  # <- writes
accuracy = float(((hard == 1.0) == y.numpy()).mean())
loss.backward()
