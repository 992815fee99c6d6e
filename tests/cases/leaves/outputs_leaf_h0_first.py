# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: cell.weight_hh
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
cell = nn.RNNCell(3,4); head = nn.Linear(4,1); opt = torch.optim.SGD([*cell.parameters(), *head.parameters()], 0.1); xs = torch.randn(5,2,3); y = torch.randn(6,2,1)
# %% check
for epoch in range(3):
    hs = torch.zeros(6,2,4, requires_grad=True)
    h = torch.ones(2,4)
    hs[0] = h  # <- writes
    for t in range(5):
        h = cell(xs[t], h)
        hs[t+1] = h
    loss = F.mse_loss(head(hs), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
