"""A plotting helper undoes the normalisation of the first image through a NumPy alias."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: conv.weight.grad; loss; preview

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

conv = nn.Conv2d(1, 2, 3)
images = torch.randn(2, 1, 5, 5)

def to_picture(image):
    pixels = image.numpy().transpose(1, 2, 0)
    pixels *= 0.25  # <- writes
    return pixels + 0.5

# %% check
loss = conv(images).pow(2).mean()  # <- saves
preview = to_picture(images[0])
loss.backward()
