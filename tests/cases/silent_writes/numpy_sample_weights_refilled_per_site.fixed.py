"""One NumPy array of sample weights is refilled for each site before a single backward."""
# kind: silent-write
# compare: model.weight.grad; total

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import numpy as np
model = nn.Linear(3, 1)
sites = [(torch.randn(5, 3), torch.randn(5), np.linspace(0.2, i + 1, 5)) for i in range(3)]
weights = np.zeros(5, dtype=np.float32)

# %% check
terms = []
for x, y, propensity in sites:
    weights[:] = 1 / propensity
    err = (model(x).squeeze(1) - y) ** 2
    terms.append((err * torch.tensor(weights)).mean())
total = sum(terms)
total.backward()
