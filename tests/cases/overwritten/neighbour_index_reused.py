"""Neighbour features are gathered twice with an index tensor that the helper patches each time."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: xyz.grad; feat.grad; loss; nbrs

# %% setup
import torch
torch.manual_seed(0)
xyz = torch.randn(5, 3, requires_grad=True)
feat = torch.randn(5, 2, requires_grad=True)
nbrs = torch.tensor([[1, 2, -1], [0, 3, 4], [0, -1, -1], [1, 4, -1], [1, 3, 2]])

def lookup(values, ids):
    padded = torch.cat([values, values.new_zeros(1, values.shape[1])])
    ids[ids < 0] = len(values)  # <- writes
    wide = ids.view(-1, 1).expand(-1, values.shape[1])
    return padded.gather(0, wide).view(*ids.shape, -1)  # <- saves

# %% check
rel = lookup(xyz, nbrs) - xyz[:, None]
closeness = torch.exp(-rel.pow(2).sum(-1, keepdim=True) / 4)
pooled = (closeness * lookup(feat, nbrs)).sum(1)
loss = pooled.pow(2).mean()
loss.backward()
