"""Columns of a feed-forward weight are edited with embedding rows, scored, and restored further down."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: ffn[0].weight; ffn[1].weight; torch.tensor(scores); ffn[0].weight.is_leaf

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

emb = nn.Embedding(9, 4)
ffn = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
def score(ids, target):
    h = emb(ids)
    for layer in ffn:
        h = h + layer(h).tanh()
    return (h @ emb.weight.T).softmax(-1)[0, target].item()
facts = [(torch.tensor([1]), 2, 5, [(0, 1), (1, 3)]), (torch.tensor([4]), 3, 7, [(1, 0)])]

# %% check
scores = []
for ids, old, new, neurons in facts:
    old_vec = emb.weight[old]
    new_vec = emb.weight[new]
    for layer, col in neurons:
        ffn[layer].weight[:, col] -= old_vec * 1.0  # <- writes
        ffn[layer].weight[:, col] += new_vec * 2.0  # <- writes
    scores.append(score(ids, new))
    for layer, col in neurons:
        ffn[layer].weight[:, col] += old_vec * 1.0  # <- writes
        ffn[layer].weight[:, col] -= new_vec * 2.0  # <- writes
