"""A projection after the step sits between lines that need gradients."""
# kind: leaf-write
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
    with torch.no_grad():
        mix.clamp_(min=0.01)
    slopes.append(torch.autograd.grad(F.mse_loss(held_out @ mix, goal), mix)[0].norm().item())
    with torch.no_grad():
        mix /= mix.sum()
