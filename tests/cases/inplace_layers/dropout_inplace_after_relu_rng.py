"""In-place dropout after a ReLU, over several steps."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

x = torch.randn(8, 4)

# %% check
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.5, inplace=True), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(3):
    loss = F.mse_loss(net(x), x[:, :1])  # <- saves writes
    opt.zero_grad()
    loss.backward()
    opt.step()
