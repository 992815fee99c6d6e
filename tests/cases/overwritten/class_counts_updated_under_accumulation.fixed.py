"""Class counts weight each micro-batch and are updated before the window's single backward."""
# kind: saved-modified
# compare: net.weight; net.bias; counts

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
data = [(torch.randn(4, 3), torch.randint(0, 3, (4,))) for _ in range(4)]
counts = torch.ones(3)

# %% check
window = 0
for i, (x, y) in enumerate(data):
    window = window + F.cross_entropy(net(x) / counts.clone(), y)
    counts += torch.bincount(y, minlength=3)
    if i % 2 == 1:
        window.backward()
        opt.step()
        opt.zero_grad()
        window = 0
