"""An optimised image is clamped to the pixel range after every step."""
# kind: leaf-write
# compare: canvas

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

probe = nn.Conv2d(1, 2, 3).requires_grad_(False)
canvas = torch.rand(1, 1, 5, 5, requires_grad=True)
opt = torch.optim.Adam([canvas], lr=0.2)

# %% check
for step in range(4):
    opt.zero_grad()
    (-probe(canvas)[:, 0].pow(2).mean()).backward()
    opt.step()
    with torch.no_grad():
        canvas.clamp_(0, 1)
