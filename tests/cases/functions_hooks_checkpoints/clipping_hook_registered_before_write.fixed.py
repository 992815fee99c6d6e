"""A gradient hook clips at the activation, before the in-place gain; on a later tensor it would clip other numbers."""
# kind: saved-modified
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
x, y = torch.randn(4, 3), torch.randn(4, 3) * 3

# %% check
for step in range(3):
    h = torch.tanh(net(x))
    h.register_hook(lambda g: g.clamp(-0.5, 0.5))
    h = h * 4
    loss = F.mse_loss(h, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
