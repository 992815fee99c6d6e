"""A double buffer has its idle half refilled through NumPy while the other half waits for backward."""
# kind: safe
# compare: net.weight.grad; slots

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(3, 1)
slots = torch.randn(2, 4, 3)
raw = slots.numpy()

# %% check
for step in range(4):
    loss = net(slots[step % 2]).pow(2).mean()
    raw[(step + 1) % 2] = torch.randn(4, 3).numpy()
    loss.backward()
