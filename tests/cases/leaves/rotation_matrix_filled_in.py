"""A homogeneous rotation filled into a matrix that was made with requires_grad=True."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: theta

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

theta = torch.tensor(0.3, requires_grad=True)
opt = torch.optim.SGD([theta], lr=0.1)
points = torch.randn(8, 3)
goal = points[:, [1, 0, 2]] * torch.tensor([-1.0, 1.0, 1.0])

# %% check
for step in range(5):
    R = torch.zeros(3, 3, requires_grad=True)
    R[2, 2] = 1.0  # <- writes
    R[0, 0] = torch.cos(theta)
    R[0, 1] = -torch.sin(theta)
    R[1, 0] = torch.sin(theta)
    R[1, 1] = torch.cos(theta)
    loss = F.mse_loss(points @ R.T, goal)
    opt.zero_grad()
    loss.backward()
    opt.step()
