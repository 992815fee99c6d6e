"""The running sum is the first expert's own output, which a balance loss reads from the list."""
# kind: saved-modified
# compare: experts[0].weight; experts[0].bias; experts[1].weight; experts[1].bias; experts[2].weight; experts[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

experts = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
opt = torch.optim.SGD(experts.parameters(), lr=0.2)
x, y = torch.randn(5, 3), torch.randn(5, 2)

# %% check
for step in range(3):
    outs = [torch.tanh(e(x)) for e in experts]
    total = outs[0]
    for o in outs[1:]:
        total = total + o
    balance = torch.stack([o.abs().mean() for o in outs]).var()
    loss = F.mse_loss(total, y) + balance
    opt.zero_grad()
    loss.backward()
    opt.step()
