"""Boundary values are written straight into the grid being optimised before its energy is measured."""
# kind: leaf-write
# compare: u.grad; energy

# %% setup
import torch
torch.manual_seed(0)
u = torch.randn(4, 5, requires_grad=True)
rim = torch.linspace(0, 1, 5)

# %% check
with torch.no_grad():
    u[0], u[-1] = rim, rim.flip(0)
energy = u.diff(dim=0).square().sum() + u.diff(dim=1).square().sum()
energy.backward()
