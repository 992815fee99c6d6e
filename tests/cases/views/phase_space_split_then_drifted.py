"""A phase-space vector is split into q and p, and q drifts in place; the whole vector is read afterwards."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: launch.grad; loss; z

# %% setup
import torch
torch.manual_seed(0)
launch = torch.randn(3, 4, requires_grad=True)
units = torch.tensor([1.0, 1.0, 0.5, 0.5])
goal = torch.randn(3, 4)

def drift(z, dt):
    q, p = z.split(2, dim=-1)
    q += dt * p  # <- writes
    return z

# %% check
z = launch * units
for dt in (0.1, 0.2):
    z = drift(z, dt)
loss = (z - goal).pow(2).sum()
loss.backward()
