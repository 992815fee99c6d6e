"""Each predicted skeleton is moved so that its first joint is at the origin."""
# kind: view-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: lift.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

lift = nn.Linear(8, 12)
keypoints, truth = torch.randn(3, 8), torch.randn(3, 4, 3)

# %% check
poses = lift(keypoints).view(3, 4, 3)
for pose in poses:
    pose -= pose[0].clone()  # <- writes
loss = (poses - truth).pow(2).mean()
loss.backward()
