"""The forget-gate part of an LSTM bias is initialised to one outside no_grad."""
# kind: leaf-write
# compare: lstm.bias_ih_l0; lstm.bias_ih_l0.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

lstm = nn.LSTM(2, 3)
sequence = torch.randn(4, 1, 2)

# %% check
with torch.no_grad():
    lstm.bias_ih_l0[3:6].fill_(1.0)
out, _ = lstm(sequence)
out.sum().backward()
