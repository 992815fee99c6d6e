"""Noise levels of a scalar Kalman filter are fitted by maximum likelihood."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: log_q.grad; log_r.grad; nll

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

log_q = torch.tensor(-1.0, requires_grad=True)
log_r = torch.tensor(0.2, requires_grad=True)
readings = torch.randn(5, 3).cumsum(0)

# %% check
mean, var, nll = torch.zeros(3), torch.ones(3), 0.0
for z in readings:
    var = var + log_q.exp()
    s = var + log_r.exp()
    gain = var / s  # <- saves
    err = z - mean
    nll += (s.log() + err ** 2 / s).sum()
    mean += gain * err
    var *= 1 - gain  # <- saves, writes
nll.backward()
