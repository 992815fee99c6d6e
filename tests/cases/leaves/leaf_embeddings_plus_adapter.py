"""An adapter's output is added with += to input embeddings that were marked as requiring grad."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: adapter.weight.grad; readout.weight.grad; loss

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
table = nn.Embedding(10, 4).requires_grad_(False)
adapter, readout = nn.Linear(3, 4), nn.Linear(4, 1)
ids, picture = torch.tensor([1, 4, 7]), torch.randn(3)

# %% check
embeds = table(ids)
embeds.requires_grad_(True)  # the checkpointing recipe asks for this
embeds += 0.5 * adapter(picture)  # <- writes
loss = readout(embeds).pow(2).mean()
loss.backward()
