"""Forward kinematics stores each joint's transform next to the parent it was computed from."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: local.grad; world

# %% setup
import torch
torch.manual_seed(0)

local = torch.randn(4, 2, 2, requires_grad=True)
PARENT = [None, 0, 1, 1]

# %% check
world = torch.empty(4, 2, 2)
world[0] = local[0]
for joint in range(1, 4):
    world[joint] = world[PARENT[joint]] @ local[joint]  # <- saves, writes
world[2:].pow(2).sum().backward()
