"""A hand-written gated cell adds a bias to one output of chunk."""
# kind: view-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: cell.proj.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MinimalGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(7, 8)

    def forward(self, x, h):
        keep, new = self.proj(torch.cat([x, h], 1)).chunk(2, 1)
        keep += 1.0  # <- writes
        return torch.lerp(new.tanh(), h, keep.sigmoid())

cell = MinimalGate()
xs = torch.randn(3, 2, 3)

# %% check
h = torch.zeros(2, 4)
for x in xs:
    h = cell(x, h)
loss = h.pow(2).sum()
loss.backward()
