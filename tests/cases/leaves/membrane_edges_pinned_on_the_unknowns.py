"""Boundary values are written straight into the grid being optimised before its energy is measured."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: u.grad; energy

# %% setup
import torch
torch.manual_seed(0)
u = torch.randn(4, 5, requires_grad=True)
rim = torch.linspace(0, 1, 5)

# %% check
u[0], u[-1] = rim, rim.flip(0)  # <- writes
energy = u.diff(dim=0).square().sum() + u.diff(dim=1).square().sum()
energy.backward()
