"""Adapter tuning with checkpointing, where a hook makes the frozen embedding output require grad."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: model.adapter[0].weight.grad; model.adapter[2].weight.grad; loss

# %% setup
from torch.utils.checkpoint import checkpoint
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(25, 8).requires_grad_(False)
        self.places = nn.Embedding(6, 8).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(8, 3), nn.GELU(), nn.Linear(3, 8))
        self.out = nn.Linear(8, 4).requires_grad_(False)

    def forward(self, ids):
        h = self.words(ids)
        h += self.places(torch.arange(ids.size(1)))  # <- writes
        h = h + checkpoint(self.adapter, h, use_reentrant=True)
        return self.out(h)

model = Tagger()
ids, tags = torch.randint(0, 25, (3, 6)), torch.randint(0, 4, (3, 6))

# %% check
# without this the checkpointed adapter gets no gradient at all
model.words.register_forward_hook(lambda mod, args, out: out.requires_grad_(True))
loss = F.cross_entropy(model(ids).transpose(1, 2), tags)
loss.backward()
