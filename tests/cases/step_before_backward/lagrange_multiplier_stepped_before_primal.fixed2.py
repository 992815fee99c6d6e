"""Primal-dual training under a budget, with an optimizer for each side."""
# kind: saved-modified
# compare: w; lam

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

w = nn.Parameter(torch.randn(4))
lam = nn.Parameter(torch.tensor(0.5))
primal = torch.optim.SGD([w], lr=0.05)
dual = torch.optim.SGD([lam], lr=0.05)
X, y = torch.randn(12, 4), torch.randn(12)

# %% check
for it in range(4):
    excess = w.pow(2).sum() - 1
    lagrangian = F.mse_loss(X @ w, y) + lam * excess
    dual.zero_grad()
    (-lam * excess.detach()).backward()
    dual.step()
    primal.zero_grad()
    lagrangian = F.mse_loss(X @ w, y) + lam * excess
    lagrangian.backward()
    primal.step()
