"""Channels from unbind are shifted by a helper that returns the parent tensor."""
# kind: view-write
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def to_world(points, origin):
    px, py = points[..., 0], points[..., 1]
    px += origin[0]
    if origin[1] != 0:
        py += origin[1]
    return points
net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
data = [(torch.randn(4, 3), torch.randn(4, 2), (1.0, 0.0)), (torch.randn(2, 4, 3), torch.randn(2, 4, 2), (-1.0, 2.0))]

# %% check
for x, goal, origin in data:
    loss = F.mse_loss(to_world(net(x), origin), goal)
    opt.zero_grad()
    loss.backward()
    opt.step()
