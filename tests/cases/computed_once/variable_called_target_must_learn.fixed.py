"""The tensor called `frozen_targets` is the only way the prototypes get a gradient."""
# kind: graph-reused
# compare: net.weight; net.bias; prototypes

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 4)
prototypes = nn.Parameter(torch.randn(2, 4))
opt = torch.optim.SGD([{"params": net.parameters()}, {"params": [prototypes], "lr": 0.5}], lr=0.1)
data = [(torch.randn(5, 3), torch.randint(0, 2, (5,))) for _ in range(3)]

# %% check
for x, y in data:
    frozen_targets = F.normalize(prototypes, dim=1)
    loss = F.cross_entropy(net(x) @ frozen_targets.t(), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
