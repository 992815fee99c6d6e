"""Conditional GAN that computes both losses and then updates the two networks in turn."""
# kind: saved-modified
# compare: gen[0].weight; gen[0].bias; gen[2].weight; gen[2].bias; disc[0].weight; disc[0].bias; disc[2].weight; disc[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

gen = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 1, 1))
disc = nn.Sequential(nn.Conv2d(2, 3, 3), nn.LeakyReLU(0.2), nn.Conv2d(3, 1, 1))
opt_g = torch.optim.SGD(gen.parameters(), lr=0.1)
opt_d = torch.optim.SGD(disc.parameters(), lr=0.3)
pairs = [(torch.randn(2, 1, 4, 4), torch.randn(2, 1, 4, 4)) for _ in range(3)]

# %% check
for sketch, photo in pairs:
    fake = gen(sketch)
    on_real = disc(torch.cat([sketch, photo], 1))
    on_fake = disc(torch.cat([sketch, fake.detach()], 1))
    loss_d = (on_real - 1).pow(2).mean() + on_fake.pow(2).mean()
    fooled = disc(torch.cat([sketch, fake], 1))
    loss_g = (fooled - 1).pow(2).mean() + F.l1_loss(fake, photo)
    opt_g.zero_grad()
    loss_g.backward()
    opt_d.zero_grad()
    loss_d.backward()
    opt_d.step()
    opt_g.step()
