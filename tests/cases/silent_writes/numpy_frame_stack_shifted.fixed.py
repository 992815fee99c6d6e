"""A NumPy frame stack is shifted while earlier Q-values still wait for backward."""
# kind: silent-write
# compare: qnet.weight; qnet.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import numpy as np
rng = np.random.default_rng(0)
qnet = nn.Linear(3, 2)
opt = torch.optim.SGD(qnet.parameters(), lr=0.1)
frames = rng.normal(size=3).astype(np.float32)

# %% check
losses = []
for t in range(4):
    q = qnet(torch.from_numpy(frames).clone())
    losses.append((q[t % 2] - 1.0) ** 2)
    frames[:] = np.append(frames[1:], rng.normal())
opt.zero_grad()
torch.stack(losses).mean().backward()
opt.step()
