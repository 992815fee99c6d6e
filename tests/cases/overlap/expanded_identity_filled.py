"""A batch of homogeneous transforms starts as an expanded identity and gets its translations filled in."""
# kind: overlap-write
# rewrite: fix
# verify: no reference
# compare: shift.grad; loss; pose

# %% setup
import torch
torch.manual_seed(0)
shift = torch.randn(4, 2, requires_grad=True)
corners = torch.cat([torch.randn(4, 2, 5), torch.ones(4, 1, 5)], dim=1)

def identities(n):
    return torch.eye(3).expand(n, 3, 3)

# %% check
pose = identities(len(shift))
pose[:, :2, 2] = shift  # <- writes
moved = pose @ corners
loss = moved[:, :2].pow(2).mean()
loss.backward()
