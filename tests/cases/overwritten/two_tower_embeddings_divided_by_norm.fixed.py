"""A two-tower recommender normalises a dict of embeddings."""
# kind: saved-modified
# compare: towers["user"].weight; towers["item"].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

towers = nn.ModuleDict({"user": nn.Linear(5, 4), "item": nn.Linear(7, 4)})
opt = torch.optim.SGD(towers.parameters(), lr=0.1)
batches = [{"user": torch.randn(6, 5), "item": torch.randn(6, 7)} for _ in range(3)]

# %% check
for batch in batches:
    emb = {side: towers[side](v) for side, v in batch.items()}
    for side in emb:
        emb[side] = emb[side] / emb[side].norm(dim=1, keepdim=True)
    loss = F.cross_entropy(5 * emb["user"] @ emb["item"].T, torch.arange(6))
    opt.zero_grad()
    loss.backward()
    opt.step()
