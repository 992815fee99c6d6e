# kind: graph-reused
# compare: cell.weight_hh
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
cell = nn.RNNCell(3,4); opt = torch.optim.SGD(cell.parameters(), 0.1)
xs = torch.randn(12,2,3); ys = torch.randn(12,2,4)
# %% check
states = [torch.zeros(2,4)]
loss = 0
for t in range(12):
    h = cell(xs[t], states[-1])
    states.append(h)
    loss = loss + F.mse_loss(h, ys[t])
    if (t + 1) % 4 == 0:
        opt.zero_grad()
        loss.backward()
        opt.step()
        loss = 0
        states[-1] = states[-1].detach()
