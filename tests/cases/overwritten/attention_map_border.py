"""A spatial attention map has its border blanked before it gates the image."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: conv.weight.grad; loss; gate

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
conv = nn.Conv2d(3, 1, 3, padding=1)
img = torch.randn(2, 3, 6, 6)
trim_edges = True

# %% check
gate = nn.functional.relu(conv(img))  # <- saves
if trim_edges:
    # padding makes the outer ring unreliable
    for edge in (0, -1):
        gate[..., edge, :] = 0  # <- writes
        gate[..., edge] = 0  # <- writes
loss = (img * (1 + gate)).pow(2).mean()
loss.backward()
