"""The view that a gradient-reversal Function returns meets an in-place ReLU; the features are not read again."""
# kind: view-write
# compare: features.weight; features.bias; domain[1].weight; domain[1].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()
    @staticmethod
    def backward(ctx, grad):
        return -grad
features = nn.Linear(3, 4)
domain = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2))
opt = torch.optim.SGD([*features.parameters(), *domain.parameters()], lr=0.2)
x, d = torch.randn(6, 3), torch.randint(0, 2, (6,))

# %% check
for step in range(3):
    f = features(x)
    task = (f[:, 0] - x[:, 0]).abs().mean()
    logits = domain(Reverse.apply(f))
    opt.zero_grad()
    (task + F.cross_entropy(logits, d)).backward()
    opt.step()
