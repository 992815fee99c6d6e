"""Stale rows of a frozen item table are reset through .data between two forward passes."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: users.grad; loss; items

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)
users = torch.randn(2, 3, 4, requires_grad=True)
items = torch.randn(6, 4)
clicks = torch.tensor([[0, 2, 5], [1, 3, 4]])

def evict(table, rows):
    table.data[rows] = 0.01  # <- writes

# %% check
loss = 0
for part in range(2):
    scores = users[part] @ items.T  # <- saves
    loss = loss + F.cross_entropy(scores, clicks[part])
    if part == 0:
        evict(items, [2, 5])
loss.backward()
