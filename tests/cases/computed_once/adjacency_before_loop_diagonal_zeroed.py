"""A learned adjacency matrix with its diagonal zeroed, built before the loop."""
# kind: graph-reused
# rewrite: choice
# compare: logits

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

logits = nn.Parameter(torch.randn(4, 4))
opt = torch.optim.SGD([logits], lr=0.5)
x = torch.randn(16, 4)

# %% check
adjacency = torch.sigmoid(logits) * 2  # <- saves
adjacency[range(4), range(4)] = 0  # <- saves
for step in range(4):
    loss = F.mse_loss(x @ adjacency, x)
    opt.zero_grad()
    loss.backward()
    opt.step()
