"""A delay line is shifted by assigning one slice of it to an overlapping slice."""
# kind: overlap-write
# rewrite: fix
# verify: no reference
# compare: taps.grad; history

# %% setup
import torch
torch.manual_seed(0)

taps = torch.randn(5, requires_grad=True)
history = torch.arange(5.0)

# %% check
history[1:] = history[:-1]  # <- writes
history[0] = 9.0
(taps @ history).pow(2).backward()
