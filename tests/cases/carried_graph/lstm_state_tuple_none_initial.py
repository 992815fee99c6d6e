"""Truncated BPTT with an LSTM state that starts as None."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: lstm.weight_hh_l0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

lstm, head = nn.LSTM(2, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*lstm.parameters(), *head.parameters()], lr=0.1)
chunks = torch.randn(4, 3, 2, 2)

# %% check
state = None
for x in chunks:
    out, state = lstm(x, state)  # <- saves
    loss = F.mse_loss(head(out), x[..., :1])
    opt.zero_grad()
    loss.backward()
    opt.step()
