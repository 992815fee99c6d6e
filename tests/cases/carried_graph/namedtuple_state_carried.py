"""A recurrent state in a namedtuple, carried between updates."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: cell.weight_hh

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from collections import namedtuple
State = namedtuple("State", "h c")
cell = nn.LSTMCell(2, 4)
opt = torch.optim.SGD(cell.parameters(), lr=0.1)
xs = torch.randn(4, 3, 2)

# %% check
state = State(torch.zeros(3, 4), torch.zeros(3, 4))
for x in xs:
    state = State(*cell(x, (state.h, state.c)))  # <- saves
    loss = F.mse_loss(state.h[:, :2], x)
    opt.zero_grad()
    loss.backward()
    opt.step()
