"""A least-squares GAN trains its discriminator on fakes that were not detached."""
# kind: graph-reused
# compare: forger[0].weight; judge.weight

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

forger = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
judge = nn.Linear(4, 1)
opt_f = torch.optim.SGD(forger.parameters(), lr=0.1)
opt_j = torch.optim.SGD(judge.parameters(), lr=0.1)

# %% check
for real in torch.rand(3, 6, 4):
    fake = forger(torch.randn(6, 2))
    opt_j.zero_grad()
    ((judge(real) - 1).pow(2).mean() + judge(fake.detach()).pow(2).mean()).backward()
    opt_j.step()
    opt_f.zero_grad()
    (judge(fake) - 1).pow(2).mean().backward()
    opt_f.step()
