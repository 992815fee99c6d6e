"""Greedy pointer decoder that keeps a visited mask and a current-city index up to date."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: enc.weight.grad; loss; visited; here

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
B, N = 3, 5
cities = torch.rand(B, N, 2)
enc = nn.Linear(2, 8)
rows = torch.arange(B)

# %% check
emb = torch.tanh(enc(cities))
visited = torch.zeros(B, N, dtype=torch.bool)
visited[:, 0] = True
here = torch.zeros(B, dtype=torch.long)
logps = []
for _ in range(N - 1):
    query = emb[rows, here]  # <- saves
    logits = torch.einsum("bnd,bd->bn", emb, query)
    logp = logits.masked_fill(visited, -1e9).log_softmax(1)  # <- saves
    pick = logp.argmax(1, keepdim=True)
    logps.append(logp.gather(1, pick))
    visited.scatter_(1, pick, True)  # <- writes
    here[:] = pick[:, 0]  # <- writes
loss = -torch.cat(logps, 1).sum(1).mean()
loss.backward()
