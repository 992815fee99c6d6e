"""A forecast is put back into its units by a helper, to log the error as a float."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: errors; lstm.weight_hh_l0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

lstm = nn.LSTM(2, 1)
opt = torch.optim.SGD(lstm.parameters(), lr=0.1)
x, y = torch.randn(5, 4, 2), torch.rand(5, 4, 1)

def to_degrees(t):
    t *= 30.0  # <- writes

def train_step():
    pred, _ = lstm(x)  # <- saves
    loss = (pred - y).abs().mean()
    to_degrees(pred)
    error = (pred - 30 * y).abs().mean().item()
    opt.zero_grad()
    loss.backward()
    opt.step()
    return error

# %% check
errors = [train_step() for _ in range(3)]
