"""Synthetic labels are made, in an earlier cell, from true weights that were given requires_grad."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# observed: partly
# compare: W; b

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

X = torch.randn(24, 2)
true_W = torch.randn(2, 1, requires_grad=True)
true_b = torch.randn(1, requires_grad=True)
Y = X.mm(true_W) + true_b
def batches(X, Y, size):
    order = torch.randperm(len(X))
    for i in range(0, len(X), size):
        yield X[order[i:i + size]], Y[order[i:i + size]]
def sgd(params, lr):
    with torch.no_grad():
        for p in params:
            p -= lr * p.grad
            p.grad.zero_()
W = torch.normal(0, 0.1, (2, 1), requires_grad=True)
b = torch.zeros(1, requires_grad=True)

# %% check
for epoch in range(2):
    for x, y in batches(X, Y, 8):
        l = ((x.mm(W) + b - y) ** 2).mean()
        l.backward()
        sgd([W, b], 0.1)
