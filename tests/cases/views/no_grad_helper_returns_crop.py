"""A helper decorated with no_grad returns a crop, and a learnable patch is added to it."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: conv.weight.grad; patch.grad; image

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

conv = nn.Conv2d(1, 1, 1)
patch = torch.randn(2, 2, requires_grad=True)

@torch.no_grad()
def centre(image):
    return image[0, 1:3, 1:3]

# %% check
image = conv(torch.randn(1, 4, 4))
centre(image).add_(patch)  # <- writes
image.pow(2).mean().backward()
