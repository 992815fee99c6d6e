"""Oscillator phases are wrapped through .data, to get round an in-place error, after a drift penalty used them."""
# kind: silent-write
# compare: freq.grad; loss; phase

# %% setup
import torch
torch.manual_seed(0)
import math
freq = torch.tensor([1.3, 4.1, 7.7], requires_grad=True)
times = torch.linspace(0.5, 2.0, 4)
measured = torch.rand(3, 4) * 2 * math.pi
nominal = torch.outer(torch.tensor([1.0, 4.0, 8.0]), times)

# %% check
phase = torch.outer(freq, times)
drift = torch.nn.functional.mse_loss(phase, nominal)
phase = phase % (2 * math.pi)
loss = drift + (phase - measured).abs().mean()
loss.backward()
