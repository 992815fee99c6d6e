"""Ray marching narrows the boolean mask that torch.where used on the step before."""
# kind: saved-modified
# compare: density.grad; light

# %% setup
import torch
torch.manual_seed(0)

density = torch.rand(4, 5, requires_grad=True)

# %% check
alive = torch.ones(5, dtype=torch.bool)
light = torch.ones(5)
for slab in density:
    light = torch.where(alive, light * torch.exp(-slab), light)
    alive = alive & (light > 0.4)
light.sum().backward()
