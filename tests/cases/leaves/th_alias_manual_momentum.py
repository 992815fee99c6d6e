"""Hand-written momentum in a file that knows the library only as th."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: w; velocity

# %% setup
import torch as th
from torch import nn
th.manual_seed(0)

w = th.randn(3, requires_grad=True)
velocity = th.zeros(3)
x, y = th.randn(8, 3), th.randn(8)

# %% check
for step in range(4):
    loss = (x @ w - y).pow(2).mean()
    loss.backward()
    velocity.mul_(0.9).add_(w.grad)
    w.sub_(0.1 * velocity)  # <- writes
    w.grad = None
