# kind: leaf-write
# rewrite: choice
# set: aimed at the rules
# compare: w.grad; torch.zeros(()) if s.grad is None else s.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
w = torch.randn(3, requires_grad=True); s = nn.Parameter(torch.tensor(2.0)); x = torch.randn(5,3)
# %% check
scale = s.clamp_(max=4.6).exp()  # <- writes
loss = (scale * (x @ w)).pow(2).mean()
loss.backward()
