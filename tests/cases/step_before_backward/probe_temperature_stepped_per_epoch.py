"""Online probe on an autoencoder; its temperature is updated once per epoch."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: log_temp; probe.weight; encoder[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
decoder, probe = nn.Linear(3, 4), nn.Linear(3, 2)
log_temp = nn.Parameter(torch.zeros(()))
opt_ae = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.05)
opt_probe = torch.optim.SGD(probe.parameters(), lr=0.1)
opt_temp = torch.optim.SGD([log_temp], lr=0.1)
xs = torch.randn(20, 8, 4)
batches = [(x, (x[:, 0] > 0).long()) for x in xs]

# %% check
for epoch in range(2):
    opt_temp.zero_grad()
    for x, y in batches:
        z = encoder(x)  # <- saves
        opt_ae.zero_grad()
        F.mse_loss(decoder(z), x).backward(retain_graph=True)
        opt_ae.step()  # <- writes
        probe_loss = F.cross_entropy(probe(z) / log_temp.exp(), y)
        opt_probe.zero_grad()
        probe_loss.backward()
        opt_probe.step()
    opt_temp.step()
