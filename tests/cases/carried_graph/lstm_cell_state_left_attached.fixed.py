"""Truncated backpropagation detaches an LSTM cell's hidden state and forgets its cell state."""
# kind: graph-reused
# compare: cell.weight_hh; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

cell = nn.LSTMCell(2, 3)
opt = torch.optim.SGD(cell.parameters(), lr=0.5)
windows = torch.randn(3, 2, 4, 2)

# %% check
h, c = torch.zeros(4, 3), torch.zeros(4, 3)
for window in windows:
    h = h.detach()
    c = c.detach()
    for frame in window:
        h, c = cell(frame, (h, c))
    loss = (h - 0.5).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
