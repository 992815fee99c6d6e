"""A decoder that calls backward for each token and steps once per sequence."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: encoder.weight; cell.weight_hh

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

encoder, cell, head = nn.Linear(3, 4), nn.GRUCell(2, 4), nn.Linear(4, 2)
opt = torch.optim.SGD([*encoder.parameters(), *cell.parameters(), *head.parameters()], lr=0.1)
source, seq = torch.randn(3, 3), torch.randn(6, 3, 2)

# %% check
opt.zero_grad()
h = torch.tanh(encoder(source))
for t in range(5):
    h = cell(seq[t], h)  # <- saves
    loss = F.mse_loss(head(h), seq[t + 1])
    loss.backward()
opt.step()
