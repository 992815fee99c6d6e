# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class RunNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(3))
    def track(self, x):
        with torch.no_grad():
            self.scale.mul_(0.5).add_(0.5 / x.std(0))  # <- writes
        return x
    def forward(self, x):
        return self.scale * self.track(x)  # <- saves
lin, norm = nn.Linear(3, 3), RunNorm()
a, b = torch.randn(6, 3), torch.randn(6, 3)
# %% check
loss = F.mse_loss(norm(lin(a)), norm(lin(b)))
loss.backward()
