"""A forward hook ablates two channels, and a saliency map is asked for."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: image.grad; net[0].weight.grad; net[0].bias.grad; net[3].weight.grad; net[3].bias.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Conv2d(1, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
def ablate(module, args, output):
    output[:, [0, 2]] = 0  # <- writes
    return output
image = torch.randn(1, 1, 3, 3, requires_grad=True)

# %% check
handle = net[1].register_forward_hook(ablate)
scores = net(image)  # <- saves
handle.remove()
scores[0, 1].backward()
saliency = image.grad.abs()
