"""A penalty on the encoder's output at anchor points, computed before the loop."""
# kind: graph-reused
# rewrite: choice
# compare: encoder[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(encoder.parameters(), lr=0.05)
x, anchors = torch.randn(16, 2), torch.randn(3, 2) * 3

# %% check
anchor_loss = encoder(anchors).pow(2).mean()  # <- saves
for step in range(5):
    loss = F.mse_loss(encoder(x), x[:, :1]) + anchor_loss
    opt.zero_grad()
    loss.backward()
    opt.step()
