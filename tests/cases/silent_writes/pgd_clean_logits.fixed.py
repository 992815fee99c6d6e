# kind: silent-write
# compare: net.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
X, y = torch.randn(6, 4), torch.randint(3, (6,))
def fgsm(x, y):
    adv = x.detach().clone().requires_grad_()
    g, = torch.autograd.grad(F.cross_entropy(net(adv), y), adv)
    adv.data += 0.3 * g.sign()
    return adv.detach()
# %% check
for it in range(3):
    clean = F.cross_entropy(net(X), y)
    loss = clean + F.cross_entropy(net(fgsm(X, y)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
