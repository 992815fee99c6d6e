"""A unit direction that is normalised after each step by rebinding its name."""
# kind: graph-reused
# rewrite: choice
# compare: w; b

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

w = torch.tensor([1.0, 0.0, 0.0], requires_grad=True)
b = torch.zeros(1, requires_grad=True)
opt = torch.optim.SGD([w, b], lr=0.1)
x = torch.randn(32, 3)
y = x[:, 1] + 0.5

# %% check
for step in range(8):
    loss = F.mse_loss(x @ w + b, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    w = w / w.norm()  # <- saves
