"""A learned initial state that is set once, not for each independent sequence."""
# kind: graph-reused
# rewrite: choice
# compare: h0; cell.weight_hh

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

cell = nn.GRUCell(2, 4)
h0 = nn.Parameter(torch.zeros(1, 4))
opt = torch.optim.SGD([h0, *cell.parameters()], lr=0.1)
sequences = torch.randn(4, 3, 1, 2)

# %% check
h = h0
for sequence in sequences:
    for x in sequence:
        h = cell(x, h)  # <- saves
    loss = F.mse_loss(h[:, :2], sequence[0])
    opt.zero_grad()
    loss.backward()
    opt.step()
