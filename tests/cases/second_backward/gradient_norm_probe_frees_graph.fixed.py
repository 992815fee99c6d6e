"""From the second step on, a diagnostic takes a gradient through a loss that is still needed."""
# kind: graph-reused
# compare: trunk[0].weight; trunk[0].bias; heads.weight; heads.bias; torch.tensor(norms)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

trunk = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.Tanh())
heads = nn.Linear(4, 2)
opt = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.2)
x, y = torch.randn(6, 3), torch.randn(6, 2)
def grad_norm(loss):
    (g,) = torch.autograd.grad(loss, trunk[0].weight, retain_graph=True)
    return g.norm().item()

# %% check
norms = []
for step in range(4):
    errors = (heads(trunk(x)) - y).pow(2).mean(0)
    weight = 1.0
    if step > 0:
        norms.append(grad_norm(errors[0]))
        weight = 1 / (1 + norms[-1])
    opt.zero_grad()
    (weight * errors[0] + errors[1]).backward()
    opt.step()
