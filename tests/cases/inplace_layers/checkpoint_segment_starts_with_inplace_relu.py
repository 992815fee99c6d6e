"""VGG-like stack run through checkpoint_sequential, cut just before an in-place ReLU."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: features[0].weight.grad; features[4].weight.grad; head.weight.grad; loss

# %% setup
from torch.utils.checkpoint import checkpoint_sequential
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layers = []
for c_in, c_out in [(3, 4), (4, 4), (4, 6), (6, 6)]:
    layers += [nn.Conv2d(c_in, c_out, 3, padding=1), nn.ReLU(inplace=True)]
features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
head = nn.Linear(6, 5)
images = torch.randn(4, 3, 6, 6, requires_grad=True)
labels = torch.randint(0, 5, (4,))

# %% check
# nine layers in three segments, to fit a bigger batch
pooled = checkpoint_sequential(features, 3, images,  # <- saves, writes
                               use_reentrant=False)
loss = F.cross_entropy(head(pooled.flatten(1)), labels)
loss.backward()
