"""A window is picked under no_grad and damped afterwards with grad mode back on."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: taps.grad; loss; signal

# %% setup
import torch
torch.manual_seed(0)
taps = torch.randn(4, requires_grad=True)
frames = torch.randn(10, 4)

# %% check
signal = frames @ taps
with torch.no_grad():
    start = int(signal[:-2].abs().argmax())
    loudest = signal[start:start + 3]
loudest *= 0.25  # <- writes
loss = signal.pow(2).mean()
loss.backward()
