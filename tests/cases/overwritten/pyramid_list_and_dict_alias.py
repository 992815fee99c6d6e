"""Top-down feature pyramid merge whose levels are held both in a list and in a dict."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: convs[0].weight.grad; convs[2].weight.grad; loss; named["fine"]; levels[1]

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
convs = nn.ModuleList(nn.Conv1d(2, 3, 1) for _ in range(3))
inputs = [torch.randn(2, 2, n) for n in (8, 4, 2)]

# %% check
levels = [F.relu(c(f)) for c, f in zip(convs, inputs)]  # <- saves
named = dict(zip(["fine", "mid", "coarse"], levels))
for i in (2, 1):
    levels[i - 1] += F.interpolate(  # <- writes
        levels[i], scale_factor=2, mode="nearest"
    )
loss = named["fine"].pow(2).mean() + 0.3 * named["mid"].mean()
loss.backward()
