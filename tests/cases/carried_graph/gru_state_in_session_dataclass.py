"""A streaming model keeps its GRU state in a session dataclass."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: cell.weight_hh; readout.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from dataclasses import dataclass

@dataclass
class Session:
    h: torch.Tensor
    seen: int = 0

cell, readout = nn.GRUCell(3, 5), nn.Linear(5, 1)
opt = torch.optim.SGD([*cell.parameters(), *readout.parameters()], lr=0.2)
stream = torch.randn(4, 3, 2, 3)

def feed(s, chunk):
    for frame in chunk:
        s.h = cell(frame, s.h)  # <- saves
        s.seen += 1
    return readout(s.h)

# %% check
session = Session(torch.zeros(2, 5))
for chunk in stream:
    loss = F.mse_loss(feed(session, chunk), chunk[0, :, :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
