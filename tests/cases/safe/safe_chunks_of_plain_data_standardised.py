"""Chunks of a table that needs no gradient are standardised in place, with out=, before the forward pass."""
# kind: safe
# compare: net.weight.grad; table

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(4, 1)
table = torch.randn(6, 4)

# %% check
for columns in table.chunk(2, dim=1):
    columns -= columns.mean()
    torch.div(columns, columns.std(), out=columns)
net(table).pow(2).mean().backward()
