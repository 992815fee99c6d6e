"""Hand-written SGD over a list of tensors, with gradients from autograd.grad."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: w; b

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

w = torch.zeros(3, requires_grad=True)
b = torch.zeros(1, requires_grad=True)
params = [w, b]
x = torch.randn(32, 3)
y = x @ torch.tensor([1.0, -2.0, 0.5]) + 1

# %% check
for step in range(10):
    loss = F.mse_loss(x @ w + b, y)
    grads = torch.autograd.grad(loss, params)
    for p, g in zip(params, grads):
        p -= 0.1 * g  # <- writes
