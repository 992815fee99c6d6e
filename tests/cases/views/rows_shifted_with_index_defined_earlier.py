"""Each row is shifted in a loop; the loss uses labelled rows chosen in an earlier cell."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: layer.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layer = nn.Linear(4, 3)
x, y = torch.randn(6, 4), torch.randn(6, 3)
index = torch.tensor([0, 2, 3])   # the labelled rows

def labelled_loss(out):
    return F.mse_loss(out[index], y[index])

# %% check
out = layer(x)
for row in out:
    row -= row.mean()  # <- writes
loss = labelled_loss(out)
loss.backward()
