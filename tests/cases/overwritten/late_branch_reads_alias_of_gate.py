"""From the third epoch an auxiliary loss reads the shifted gate under another name."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net.weight; aux.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net, aux = nn.Linear(3, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*net.parameters(), *aux.parameters()], lr=0.3)
x, y = torch.randn(8, 3), torch.randn(8, 4)

# %% check
for epoch in range(5):
    gate = torch.sigmoid(net(x))  # <- saves
    shared = gate if epoch >= 2 else None
    gate -= 0.5  # <- writes
    loss = F.mse_loss(gate, y)
    if shared is not None:
        loss = loss + F.mse_loss(aux(shared), y[:, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
