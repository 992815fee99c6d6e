"""CycleGAN half-cycle whose history pool swaps old fakes into the batch it is given."""
# kind: saved-modified
# rewrite: choice
# compare: G_ab.conv2.weight; G_ba.conv1.weight.grad; D_b[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import random
torch.manual_seed(0)

class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 4, 3, padding=1)
        self.conv2 = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, img):
        feat = F.relu(self.conv1(img), inplace=True)  # <- saves
        return torch.tanh(self.conv2(feat))  # <- saves

class ImagePool:
    def __init__(self, size):
        self.size, self.images = size, []

    def query(self, batch):
        for i in range(len(batch)):
            if len(self.images) < self.size:
                self.images.append(batch[i].clone())
            elif random.random() < 0.5:
                j = random.randrange(self.size)
                old, self.images[j] = self.images[j], batch[i].clone()
                batch[i] = old  # <- writes
        return batch

random.seed(0)
G_ab, G_ba = Generator(), Generator()
D_b = nn.Sequential(nn.Conv2d(1, 4, 4, 2), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 1, 3))
opt_G = torch.optim.Adam([*G_ab.parameters(), *G_ba.parameters()], lr=2e-3, betas=(0.5, 0.999))
opt_D = torch.optim.Adam(D_b.parameters(), lr=2e-3, betas=(0.5, 0.999))
pool = ImagePool(4)
loader = [(torch.rand(4, 1, 8, 8), torch.rand(4, 1, 8, 8) * 2 - 1) for _ in range(3)]

# %% check
for real_a, real_b in loader:
    fake_b = G_ab(real_a)
    cycle_loss = F.l1_loss(G_ba(fake_b), real_a)

    history = pool.query(fake_b.detach())
    loss_D = 0.5 * ((D_b(real_b) - 1).pow(2).mean() + D_b(history).pow(2).mean())
    opt_D.zero_grad()
    loss_D.backward()
    opt_D.step()

    loss_G = (D_b(fake_b) - 1).pow(2).mean() + 10 * cycle_loss
    opt_G.zero_grad()
    loss_G.backward()
    opt_G.step()
