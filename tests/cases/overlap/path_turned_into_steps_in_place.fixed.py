"""Waypoints become step vectors by subtracting the path from itself, shifted by one, as NumPy allows."""
# kind: overlap-write
# compare: control.grad; loss; path

# %% setup
import torch
torch.manual_seed(0)
control = torch.randn(3, 2, requires_grad=True)
s = torch.linspace(0, 1, 6)[:, None]
bezier = torch.cat([(1 - s) ** 2, 2 * s * (1 - s), s ** 2], dim=1)

def to_relative(points):
    """Keeps the first point and replaces the others by their offsets."""
    points[1:] -= points[:-1].clone()

# %% check
path = bezier @ control
to_relative(path)
loss = path[1:].norm(dim=1).sum() + path[0].pow(2).sum()
loss.backward()
