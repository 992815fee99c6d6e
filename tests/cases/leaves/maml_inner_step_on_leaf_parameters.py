"""Second-order MAML whose inner loop subtracts the gradient from the shared weights."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: net[0].weight.grad; net[2].weight.grad; meta_loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
tasks = []
for amplitude in (0.5, 2.0, -1.0):
    xs = torch.rand(2, 6, 1) * 4 - 2          # support and query points
    tasks.append((xs, amplitude * xs.sin()))

def task_loss(weights, x, y):
    return F.mse_loss(torch.func.functional_call(net, weights, (x,)), y)

# %% check
meta_loss = 0
for xs, ys in tasks:
    fast = dict(net.named_parameters())
    for inner in range(2):
        grads = torch.autograd.grad(task_loss(fast, xs[0], ys[0]),
                                    list(fast.values()), create_graph=True)
        for name, g in zip(list(fast), grads):
            fast[name] -= 0.1 * g  # <- writes
    meta_loss = meta_loss + task_loss(fast, xs[1], ys[1]) / len(tasks)
meta_loss.backward()
