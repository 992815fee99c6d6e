"""A Function keeps a shared mask on ctx, and the mask is redrawn for the second pass."""
# kind: silent-write
# compare: net.weight; net.bias; mask

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        ctx.mask = mask.clone()
        return x * mask
    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask, None
net = nn.Linear(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.2)
x, y, mask = torch.randn(5, 3), torch.randn(5, 4), torch.ones(5, 4)

# %% check
for step in range(2):
    loss = 0
    for sample in range(2):
        mask.bernoulli_(0.6)
        loss = loss + F.mse_loss(Drop.apply(net(x), mask), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
