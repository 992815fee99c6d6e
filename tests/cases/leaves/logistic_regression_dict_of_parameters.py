"""Gradient descent by hand over a dict of tensors."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: params["W"]; params["b"]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

params = {"W": torch.randn(4, 3, requires_grad=True), "b": torch.zeros(3, requires_grad=True)}
X, y = torch.randn(12, 4), torch.randint(0, 3, (12,))

def sgd(params, lr):
    for p in params.values():
        p.sub_(lr * p.grad)  # <- writes
        p.grad = None

# %% check
for epoch in range(4):
    F.cross_entropy(X @ params["W"] + params["b"], y).backward()
    sgd(params, 0.3)
