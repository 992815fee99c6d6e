"""The quaternion part of a learned pose is normalised in place before it rotates some points."""
# kind: leaf-write
# rewrite: choice
# compare: pose.grad; loss

# %% setup
import torch
torch.manual_seed(0)
pose = torch.tensor([0.1, -0.2, 0.3, 1.5, 0.4, -0.3, 0.2], requires_grad=True)  # xyz, wxyz
model_pts, seen_pts = torch.randn(5, 3), torch.randn(5, 3)

def transform(pose, p):
    t, q = pose[:3], pose[3:]
    q /= q.norm()  # <- writes
    w, axis = q[0], q[1:].expand_as(p)
    twice = 2 * torch.linalg.cross(axis, p)
    return p + w * twice + torch.linalg.cross(axis, twice) + t

# %% check
loss = (transform(pose, model_pts) - seen_pts).pow(2).mean()
loss.backward()
