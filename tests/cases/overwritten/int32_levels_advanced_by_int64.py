"""Int32 levels that an embedding saved are advanced by int64 steps; the type has to stay."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: emb.weight.grad; loss; level.element_size()

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

emb = nn.Embedding(256, 3)
jumps = torch.randint(1, 9, (3, 4))
target = torch.randn(4, 3)

# %% check
level = torch.zeros(4, dtype=torch.int32)
loss = 0
for jump in jumps:
    loss = loss + F.mse_loss(emb(level), target)  # <- saves
    level += jump  # <- writes
loss.backward()
