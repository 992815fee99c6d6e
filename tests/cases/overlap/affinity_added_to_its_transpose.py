"""An affinity matrix is made symmetric by adding its own transpose in place."""
# kind: overlap-write
# rewrite: fix
# verify: no reference
# compare: nodes.grad; affinity

# %% setup
import torch
torch.manual_seed(0)

nodes = torch.randn(4, 3, requires_grad=True)
mixing = torch.randn(3, 3)

# %% check
affinity = nodes @ mixing @ nodes.T
affinity += affinity.T  # <- writes
affinity.sigmoid().mean().backward()
