"""First-order unrolled GAN: the discriminator is stepped ahead, used, and reloaded after the generator's backward."""
# kind: safe
# compare: G[0].weight; G[0].weight.grad; D[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import copy
torch.manual_seed(0)

G = nn.Sequential(nn.Linear(3, 12), nn.BatchNorm1d(12), nn.ReLU(True), nn.Linear(12, 2))
D = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 12)), nn.LeakyReLU(0.2, True), nn.Linear(12, 1))
opt_g = torch.optim.SGD(G.parameters(), lr=0.1)
opt_d = torch.optim.SGD(D.parameters(), lr=0.1, foreach=True)

def d_step(real, fake):
    opt_d.zero_grad()
    (F.relu(1 - D(real)).mean() + F.relu(1 + D(fake.detach())).mean()).backward()
    opt_d.step()

# %% check
for real in torch.randn(2, 8, 2) + 2:
    fake = G(torch.randn(8, 3))
    d_step(real, fake)
    backup = copy.deepcopy(D.state_dict())
    for _ in range(2):
        d_step(real, fake)
    g_loss = -D(fake).mean()
    opt_g.zero_grad()
    g_loss.backward()
    D.load_state_dict(backup)
    opt_g.step()
