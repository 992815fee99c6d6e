"""Style transfer computes its target Gram matrix once, through a network that was never frozen."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: canvas; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

extractor = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh())
style = torch.randn(2, 8)
canvas = torch.randn(2, 8, requires_grad=True)
opt = torch.optim.SGD([canvas], lr=0.5)

# %% check
style_features = extractor(style)  # <- saves
target = style_features @ style_features.T  # <- saves
for step in range(3):
    features = extractor(canvas)
    loss = F.mse_loss(features @ features.T, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
