"""One NumPy staging array feeds every micro-batch through torch.from_numpy."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: net.weight.grad; net.bias.grad; loss

# %% setup
import numpy as np
import torch
torch.manual_seed(0)
rng = np.random.default_rng(0)
records = rng.normal(size=(3, 4, 5))
net = torch.nn.Linear(5, 1)
staging = np.zeros((4, 5), dtype=np.float32)

# %% check
parts = []
for record in records:
    staging[:] = record  # <- writes
    xb = torch.from_numpy(staging)
    parts.append((net(xb) - 1).pow(2).mean())  # <- saves
loss = sum(parts) / len(parts)
loss.backward()
