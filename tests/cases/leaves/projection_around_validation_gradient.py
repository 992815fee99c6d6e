"""A projection after the step sits between lines that need gradients."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: mix; torch.tensor(slopes)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

mix = nn.Parameter(torch.tensor([0.2, 0.5, 0.3]))
opt = torch.optim.SGD([mix], lr=0.3)
assets, held_out, goal = torch.randn(8, 3), torch.randn(8, 3), torch.randn(8)

# %% check
slopes = []
for step in range(4):
    opt.zero_grad()
    F.mse_loss(assets @ mix, goal).backward()
    opt.step()
    mix.clamp_(min=0.01)  # <- writes
    slopes.append(torch.autograd.grad(F.mse_loss(held_out @ mix, goal), mix)[0].norm().item())
    mix /= mix.sum()  # <- writes
