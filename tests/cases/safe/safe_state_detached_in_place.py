"""Truncated backpropagation cuts an LSTM's state with detach_ and resets finished streams in place."""
# kind: safe
# compare: rnn.weight_hh_l0; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

rnn = nn.LSTM(2, 3)
opt = torch.optim.SGD(rnn.parameters(), lr=0.2)

# %% check
state = None
for n, chunk in enumerate(torch.randn(3, 4, 2, 2)):
    out, state = rnn(chunk, state)
    loss = (out - 0.5).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    for part in state:
        part.detach_()
        part[:, n % 2] = 0
