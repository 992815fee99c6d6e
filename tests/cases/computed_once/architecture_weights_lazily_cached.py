"""Mixing weights are cached on first use; detaching them would freeze the architecture search."""
# kind: graph-reused
# rewrite: choice
# set: first blind set
# compare: cell.alpha; cell.ops[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MixedOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
        self.alpha = nn.Parameter(torch.randn(3))
        self.mix = None

    def forward(self, x):
        if self.mix is None:
            self.mix = self.alpha.softmax(0)  # <- saves
        return sum(self.mix[i] * op(x) for i, op in enumerate(self.ops))

cell = MixedOp()
opt_w = torch.optim.SGD(cell.ops.parameters(), lr=0.2)
opt_alpha = torch.optim.SGD([cell.alpha], lr=1.0)
x, y = torch.randn(8, 3), torch.randn(8, 2)

# %% check
for step in range(4):
    cell.zero_grad()
    F.mse_loss(cell(x), y).backward()
    opt_w.step()
    opt_alpha.step()
