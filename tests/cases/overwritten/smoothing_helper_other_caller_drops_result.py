"""A helper's second caller, which has not run yet, relies on the write and ignores the result."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net.weight; prior

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def smooth(p, eps=0.2):
    p.mul_(1 - eps)  # <- writes
    p.add_(eps / p.shape[-1])  # <- writes
    return p

net = nn.Linear(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.5)
x, prior = torch.randn(6, 3), torch.tensor([0.7, 0.2, 0.1, 0.0])

# %% check
for epoch in range(3):
    probs = net(x).softmax(1)  # <- saves
    loss = -(prior.clone() * smooth(probs).log()).sum(1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    smooth(prior)
