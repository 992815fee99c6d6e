"""Per-channel normalisation by looping over an image that gradients must flow through."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: delta.grad; loss; shown

# %% setup
import torch
torch.manual_seed(0)
photo = torch.rand(3, 4, 4)
delta = torch.zeros(3, 4, 4, requires_grad=True)
template = torch.randn(3, 4, 4)
CENTRE, SPREAD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)

def standardise(image):
    for plane, c, s in zip(image, CENTRE, SPREAD):
        plane.sub_(c).div_(s)  # <- writes
    return image

# %% check
shown = standardise(photo + delta)
loss = (shown * template).mean().tanh()
loss.backward()
