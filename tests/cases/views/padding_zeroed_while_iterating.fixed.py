"""Padding is zeroed sentence by sentence while iterating over a batch of embeddings."""
# kind: view-write
# compare: embed.weight.grad; pooled

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

embed = nn.Embedding(7, 3)
ids = torch.randint(0, 7, (3, 4))
lengths = [2, 3, 1]

# %% check
batch = embed(ids)
for row, length in enumerate(lengths):
    batch[row, length:] = 0
pooled = batch.sum(1)
pooled.pow(2).mean().backward()
