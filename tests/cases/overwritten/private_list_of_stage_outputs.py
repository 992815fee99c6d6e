"""A module keeps its stage outputs in a private list and rescales them in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.stages[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        self._levels = [torch.sigmoid(stage(x)) for stage in self.stages]  # <- saves
        for depth, level in enumerate(self._levels):
            level /= 2 ** depth  # <- writes
        return sum(self._levels)

net = Pyramid()
x, y = torch.randn(6, 4), torch.rand(6, 4)

# %% check
loss = F.mse_loss(net(x), y)
loss.backward()
