"""Linear regression with a hand-written gradient descent step."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: w; b; loss

# %% setup
import torch
torch.manual_seed(0)
X = torch.randn(20, 2)
y = X @ torch.tensor([2.0, -1.0]) + 0.5
w = torch.zeros(2, requires_grad=True)
b = torch.zeros(1, requires_grad=True)
lr = 0.1

# %% check
for epoch in range(5):
    loss = (X @ w + b - y).pow(2).mean()
    loss.backward()
    w -= lr * w.grad  # <- writes
    b.add_(b.grad, alpha=-lr)  # <- writes
    w.grad.zero_()
    b.grad.zero_()
