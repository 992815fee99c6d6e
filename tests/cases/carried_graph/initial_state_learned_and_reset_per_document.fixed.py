"""Detaching at the top of the loop would stop the learned initial state from learning."""
# kind: graph-reused
# compare: cell.weight_ih; cell.weight_hh; cell.bias_ih; cell.bias_hh; h0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

cell = nn.GRUCell(2, 3)
h0 = nn.Parameter(torch.randn(1, 3))
opt = torch.optim.SGD([h0, *cell.parameters()], lr=0.3)
documents = torch.randn(2, 3, 1, 2)

# %% check
for doc in documents:
    h = h0
    for token in doc:
        h = cell(token, h)
        loss = (h[:, :2] - token).pow(2).sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
        h = h.detach()
