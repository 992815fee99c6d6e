"""Two losses share one Gumbel sample; a second forward would draw another."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: picker.weight; heads[0].weight; heads[1].weight; torch.rand(2)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

picker = nn.Linear(4, 3)
heads = nn.ModuleList([nn.Linear(3, 4), nn.Linear(3, 2)])
opt = torch.optim.SGD([*picker.parameters(), *heads.parameters()], lr=0.4)
x, y = torch.randn(8, 4), torch.randint(0, 2, (8,))

# %% check
for step in range(3):
    opt.zero_grad()
    choice = F.gumbel_softmax(picker(x), tau=0.7)  # <- saves
    F.mse_loss(heads[0](choice), x).backward()
    F.cross_entropy(heads[1](choice), y).backward()
    opt.step()
