"""Two rows of a soft assignment are exchanged with Python's tuple swap."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: affinity.grad; loss; assign

# %% setup
import torch
torch.manual_seed(0)
affinity = torch.randn(4, 3, requires_grad=True)
cost = torch.rand(4, 3)
i, j = 0, 2

# %% check
assign = affinity.softmax(dim=1)  # <- saves
# the annotator listed these two speakers the other way round
assign[i], assign[j] = assign[j], assign[i]  # <- writes
loss = (assign * cost).sum()
loss.backward()
