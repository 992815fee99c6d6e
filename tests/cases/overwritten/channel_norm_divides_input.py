"""A side branch L2-normalises a trunk activation with /= and the trunk carries on with the same tensor."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: stem.weight.grad; tail.weight.grad; side.gain.grad; loss

# %% setup
import torch
from torch import nn
torch.manual_seed(0)

class ChannelNorm(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.gain = nn.Parameter(torch.full((n,), 2.0))

    def forward(self, t):
        length = (t.pow(2).sum(1, keepdim=True) + 1e-6).sqrt()  # <- saves
        t /= length  # <- writes
        return t * self.gain

stem, tail, side = nn.Linear(5, 8), nn.Linear(8, 2), ChannelNorm(8)
x = torch.randn(6, 5)

# %% check
act = torch.relu(stem(x))  # <- saves
early = side(act)
late = tail(act)
loss = (early - 0.5).pow(2).mean() + late.pow(2).mean()
loss.backward()
