"""A float64 mean from NumPy is subtracted in place from an input that requires grad."""
# kind: leaf-write
# rewrite: choice
# compare: x.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import numpy as np
model = nn.Linear(3, 1)
mean = torch.tensor(np.array([0.4, 0.5, 0.6]))

def predict(images):
    images -= mean  # <- writes
    return model(images)

# %% check
x = torch.rand(2, 3, requires_grad=True)
loss = predict(x).pow(2).sum()
loss.backward()
