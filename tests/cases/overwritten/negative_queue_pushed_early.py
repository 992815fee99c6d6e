"""Contrastive loss against a ring buffer of negatives that is refreshed before backward."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: encoder.weight.grad; loss; bank.slots

# %% setup
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)

class Bank:
    def __init__(self):
        self.slots = F.normalize(torch.randn(12, 4), dim=1)
        self.head = 0

    @torch.no_grad()
    def push(self, rows):
        self.slots[self.head:self.head + len(rows)] = rows  # <- writes
        self.head = (self.head + len(rows)) % len(self.slots)

bank, encoder = Bank(), nn.Linear(6, 4)
batch, keys = torch.randn(3, 6), F.normalize(torch.randn(3, 4), dim=1)

# %% check
z = F.normalize(encoder(batch), dim=1)
pos = (z * keys).sum(1, keepdim=True)
neg = z @ bank.slots.detach().T  # <- saves
bank.push(keys)
loss = -(torch.cat([pos, neg], 1) / 0.2).log_softmax(1)[:, 0].mean()
loss.backward()
