"""One label tensor is filled with ones and then zeros before a single backward."""
# kind: saved-modified
# compare: netD[0].weight; netD[0].bias; netD[2].weight; netD[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

netD = nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.2), nn.Linear(4, 1), nn.Sigmoid())
criterion = nn.BCELoss()
optD = torch.optim.SGD(netD.parameters(), lr=0.2)
reals, fakes = torch.randn(3, 5, 3) + 1, torch.randn(3, 5, 3)

# %% check
for real, fake in zip(reals, fakes):
    netD.zero_grad()
    label = torch.full((5,), 1.0)
    errD_real = criterion(netD(real).view(-1), label)
    label = torch.zeros(5)
    errD_fake = criterion(netD(fake).view(-1), label)
    errD = errD_real + errD_fake
    errD.backward()
    optD.step()
