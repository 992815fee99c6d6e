"""Saliency through a detector head that decodes boxes on top of its sigmoid output."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: cells.grad; loss; det

# %% setup
import torch
from torch import nn
torch.manual_seed(0)

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 5)
        self.origin = torch.tensor([[0., 0.], [1., 0.], [0., 1.], [1., 1.]])
        self.prior = torch.tensor([3., 5.])

    def forward(self, f):
        p = self.proj(f).sigmoid()  # <- saves
        p[:, :2] = (p[:, :2] + self.origin) * 8  # <- writes
        p[:, 2:4] = p[:, 2:4] ** 2 * self.prior  # <- saves, writes
        return p

head = Head()
cells = torch.randn(4, 8, requires_grad=True)

# %% check
det = head(cells)
loss = det[:, 4].max() + 0.01 * det[:, :4].sum()
loss.backward()
