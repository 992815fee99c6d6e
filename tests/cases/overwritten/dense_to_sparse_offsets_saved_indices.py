"""Edge weights are read from a batch of learned adjacency matrices, then the indices get their batch offsets."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: logits.grad; lin.weight.grad; edges

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def to_edges(adj):
    flat = adj.view(-1, adj.size(-1))
    edges = flat.nonzero().t()
    weight = flat[edges[0], edges[1]]  # <- saves
    if adj.dim() == 3:
        offset = torch.arange(0, adj.size(0) * adj.size(2), adj.size(2)).repeat_interleave(adj.size(1))
        edges[1] += offset[edges[0]]  # <- writes
    return edges, weight

logits = torch.randn(2, 3, 3, requires_grad=True)
lin = nn.Linear(4, 2)
nodes = torch.randn(6, 4)

# %% check
edges, weight = to_edges(logits.relu())
A = torch.sparse_coo_tensor(edges, weight, (6, 6))
torch.sparse.mm(A, lin(nodes)).pow(2).sum().backward()
