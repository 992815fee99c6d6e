"""A module caches a table computed from a parameter that is being trained."""
# kind: graph-reused
# rewrite: choice
# compare: block.rope.freqs; block.q.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Rotary(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.freqs = nn.Parameter(1 / 100 ** (torch.arange(0, dim, 2) / dim))
        self.register_buffer("table", None, persistent=False)

    def forward(self, n):
        if self.table is not None and n <= len(self.table):
            return self.table[:n]
        angles = torch.einsum("i,j->ij", torch.arange(n).float(), self.freqs)  # <- saves
        angles = angles.repeat_interleave(2, -1)  # <- saves
        self.table = angles
        return angles

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.rope = nn.Linear(4, 4), Rotary(4)
    def forward(self, x):
        q, a = self.q(x), self.rope(x.size(1))
        return q * a.cos() + q.flip(-1) * a.sin()

block = Block()
opt = torch.optim.SGD(block.parameters(), lr=0.1)
data = torch.randn(3, 2, 5, 4)

# %% check
for x in data:
    loss = F.mse_loss(block(x), x)
    loss.backward()
    opt.step()
    opt.zero_grad()
