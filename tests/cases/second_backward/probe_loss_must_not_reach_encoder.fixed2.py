"""An online probe whose gradient on the encoder is cleared before the encoder's step."""
# kind: graph-reused
# compare: enc[0].weight; probe.weight; dec.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

enc, dec, probe = mlp(4, 3), nn.Linear(3, 4), nn.Linear(3, 2)
opt = torch.optim.SGD([*enc.parameters(), *dec.parameters()], lr=0.3)
opt_probe = torch.optim.SGD(probe.parameters(), lr=0.3)
data = [(torch.randn(8, 4), torch.randint(0, 2, (8,))) for _ in range(3)]

def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# %% check
for x, y in data:
    z = enc(x)
    update(opt, F.mse_loss(dec(z), x))
    update(opt_probe, F.cross_entropy(probe(enc(x).detach()), y))
