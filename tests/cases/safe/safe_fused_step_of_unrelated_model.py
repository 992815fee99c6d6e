"""Two peers learn from each other's detached output, and one takes a fused step before the other's backward."""
# kind: safe
# compare: left.weight; right.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

left, right = nn.Linear(3, 2), nn.Linear(3, 2)
opt_l = torch.optim.AdamW(left.parameters(), lr=0.05, fused=True)
opt_r = torch.optim.AdamW(right.parameters(), lr=0.05, foreach=True)

# %% check
for x in torch.randn(3, 4, 3):
    a, b = left(x), right(x)
    loss_l, loss_r = F.mse_loss(a, b.detach()), F.mse_loss(b, a.detach())
    for loss, opt in [(loss_l, opt_l), (loss_r, opt_r)]:
        opt.zero_grad()
        loss.backward()
        opt.step()
