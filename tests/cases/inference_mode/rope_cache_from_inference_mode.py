# kind: inference-saved
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: m.fc.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class M(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.cos = nn.Linear(4, 4), None
    def forward(self, x):
        if self.cos is None:
            self.cos = torch.arange(4.).cos()
        return self.fc(x) * self.cos  # <- writes
m, x = M(), torch.randn(3, 4)
# %% check
with torch.inference_mode():
    m(x)
m(x).sum().backward()
