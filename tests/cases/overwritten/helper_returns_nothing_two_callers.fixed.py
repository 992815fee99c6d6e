"""A procedure that centres its argument is called for predictions and for targets."""
# kind: saved-modified
# compare: net.weight; net.bias; targets

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def centre(t):
    t -= t.mean(0)
net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
x, targets = torch.randn(6, 3), torch.rand(6, 2) + 2

# %% check
for step in range(3):
    pred = net(x).sigmoid().clone()
    centre(pred)
    if step == 1:
        centre(targets)
    loss = (pred - targets).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
