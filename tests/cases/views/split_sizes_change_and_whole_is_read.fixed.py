"""Pieces of a split are scaled in place and the whole is read; the sizes differ for each batch."""
# kind: view-write
# compare: net.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
graphs = [(sizes, torch.randn(sum(sizes), 3)) for sizes in ([2, 2], [1, 4, 2], [3])]

# %% check
for sizes, nodes in graphs:
    h = net(nodes)
    h = torch.cat([part / len(part) for part in h.split(sizes)])
    loss = (h - nodes[:, :2]).pow(2).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
