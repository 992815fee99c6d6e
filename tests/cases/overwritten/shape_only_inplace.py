"""Attention pooling where shapes are adjusted with unsqueeze_ and t_."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: probe.grad; proj.grad; loss; weights; basis

# %% setup
import torch
torch.manual_seed(0)
seq = torch.randn(4, 5, 3)
probe = torch.randn(3, requires_grad=True)
proj = torch.randn(2, 3, requires_grad=True)

# %% check
weights = torch.softmax(seq @ probe, dim=1)  # <- saves
weights.unsqueeze_(1)  # <- writes
summary = torch.bmm(weights, seq)
summary.squeeze_(1)  # back to (batch, features)
basis = proj.tanh()  # <- saves
basis.t_()  # <- writes
loss = (summary @ basis).pow(2).mean()
loss.backward()
