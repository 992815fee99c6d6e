# kind: leaf-write
# compare: x.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act, self.fc = act, nn.Linear(4, 4)
    def forward(self, x):
        return self.fc(self.act(x)) + x
act = nn.ReLU(inplace=True)
net = nn.Sequential(act, nn.Linear(4, 4), Block(act), Block(act))
x = torch.randn(5, 4, requires_grad=True)
# %% check
net(x.clone()).sum().backward()
