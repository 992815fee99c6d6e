"""MAML's inner step subtracts from a dict that still holds the real parameters."""
# kind: leaf-write
# compare: net[0].weight; net[0].bias; net[2].weight; net[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
meta_opt = torch.optim.SGD(net.parameters(), lr=0.1)
tasks = [(torch.randn(5, 1), torch.randn(5, 1), a) for a in (0.5, 1.5, -1.0)]

# %% check
for support, query, amplitude in tasks:
    fast = dict(net.named_parameters())
    inner = F.mse_loss(torch.func.functional_call(net, fast, support), amplitude * support.sin())
    grads = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
    for name, g in zip(list(fast), grads):
        fast[name] = fast[name] - 0.1 * g
    outer = F.mse_loss(torch.func.functional_call(net, fast, query), amplitude * query.sin())
    meta_opt.zero_grad()
    outer.backward()
    meta_opt.step()
