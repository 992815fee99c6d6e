# kind: graph-reused
# compare: x
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
x0 = torch.randn(2,4); model = nn.Sequential(nn.Linear(4,5), nn.Tanh(), nn.Linear(5,3)); y = torch.tensor([0,1])
# %% check
x = x0.clone().requires_grad_()
for i in range(6):
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    g, = torch.autograd.grad(loss, x)
    x.data = x.data + 0.5 * g
