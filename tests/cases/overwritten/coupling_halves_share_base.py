"""Affine coupling step that shifts and scales the second half of the features in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: mix.grad; net.weight.grad; loss; out

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
data = torch.randn(8, 4)
mix = (torch.eye(4) + 0.1 * torch.randn(4, 4)).requires_grad_()
net = nn.Linear(2, 4)

def couple(v):
    keep, change = v[:, :2], v[:, 2:]
    h = net(keep)  # <- saves
    offset, gain = h[:, :2], torch.sigmoid(h[:, 2:] + 1)
    change += offset  # <- writes
    change *= gain  # <- writes
    return torch.cat([keep, change], 1), gain.log().sum(1)

# %% check
out, logdet = couple(data @ mix)
loss = (0.5 * out.pow(2).sum(1) - logdet).mean()
loss.backward()
