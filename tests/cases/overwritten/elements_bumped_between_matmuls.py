"""Each pass of a loop changes one element of a vector and multiplies by the whole vector again."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.M.grad; y

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.M = nn.Parameter(torch.randn(5, 5))
    def forward(self, a):
        v = torch.Tensor(5, 1)
        y = 0
        v = torch.mm(self.M, a)
        for i in range(5):
            v[i] = v[i] + 1  # <- writes
            y = y + torch.mm(self.M, v)  # <- saves
        return y
net = Net()

# %% check
y = net(torch.randn(5, 1))
y.pow(2).sum().backward()
