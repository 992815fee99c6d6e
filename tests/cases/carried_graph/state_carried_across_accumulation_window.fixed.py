"""The step comes every second chunk; the state's graph is freed after every chunk."""
# kind: graph-reused
# compare: rnn.weight_ih_l0; rnn.weight_hh_l0; rnn.bias_ih_l0; rnn.bias_hh_l0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

rnn = nn.RNN(2, 3)
opt = torch.optim.SGD(rnn.parameters(), lr=0.2)
chunks, ys = torch.randn(4, 2, 1, 2), torch.randn(4, 2, 1, 3)

# %% check
h = torch.zeros(1, 1, 3)
for i in range(4):
    out, h = rnn(chunks[i], h)
    F.mse_loss(out, ys[i]).backward()
    h = h.detach()
    if i % 2 == 0:
        continue
    opt.step()
    opt.zero_grad()
