"""A helper that normalises in place: one caller uses its result, a later one does not."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: class_weights; layer.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def normalise(p):
    p /= p.sum(-1, keepdim=True)  # <- writes
    return p

layer = nn.Linear(4, 3)
x, y = torch.randn(6, 4), torch.randint(0, 3, (6,))

# %% check
probs = normalise(layer(x).exp())  # <- saves
loss = F.nll_loss(probs.log(), y)
loss.backward()
class_weights = torch.bincount(y, minlength=3).float()
normalise(class_weights)
