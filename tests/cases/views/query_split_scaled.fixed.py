"""The queries of a fused projection are scaled in place after split."""
# kind: view-write
# compare: project.weight.grad; out

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

project = nn.Linear(4, 12)
tokens = torch.randn(5, 4)

# %% check
q, k, v = project(tokens).split(4, dim=-1)
q = q * 4 ** -0.5
out = (q @ k.T).softmax(-1) @ v
out.pow(2).mean().backward()
