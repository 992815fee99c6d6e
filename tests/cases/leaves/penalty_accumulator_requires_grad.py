"""An L1 penalty is accumulated into a zero that was created with requires_grad=True."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: net.weight.grad; penalty

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Linear(3, 2)
x = torch.randn(4, 3)

# %% check
penalty = torch.tensor(0.0, requires_grad=True)
for p in net.parameters():
    penalty += p.abs().sum()  # <- writes
(net(x).pow(2).mean() + 0.1 * penalty).backward()
