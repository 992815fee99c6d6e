# kind: leaf-write
# compare: z.grad; dec[1].weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
act = nn.ReLU(inplace=True)
class Res(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.fc = act, nn.Linear(4, 4)
    def forward(self, x):
        self.act(x)
        return self.fc(x)
dec = nn.Sequential(act, nn.Linear(4, 4), Res())
z = torch.randn(5, 4, requires_grad=True)
# %% check
dec(z.clone()).sum().backward()
