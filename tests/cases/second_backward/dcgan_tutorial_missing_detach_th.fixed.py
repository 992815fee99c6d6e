"""The DCGAN tutorial loop, with the detach on the fake batch left out."""
# kind: graph-reused
# compare: netG[0].weight; netD[0].weight

# %% setup
import torch as th
from torch import nn, optim
th.manual_seed(2)

netG = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
netD = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1), nn.Sigmoid())
optG, optD = optim.Adam(netG.parameters(), 0.02), optim.Adam(netD.parameters(), 0.02)
criterion = nn.BCELoss()
dataloader = th.randn(3, 8, 2) + 2

# %% check
for real in dataloader:
    netD.zero_grad()
    criterion(netD(real), th.ones(8, 1)).backward()
    fake = netG(th.randn(8, 3))
    errD_fake = criterion(netD(fake.detach()), th.zeros(8, 1))
    errD_fake.backward()
    optD.step()

    netG.zero_grad()
    errG = criterion(netD(fake), th.ones(8, 1))
    errG.backward()
    optG.step()
