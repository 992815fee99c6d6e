"""Reward fine-tuning through a checkpointed sampler whose timestep tensor is counted down in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: denoiser.time.weight.grad; denoiser.out.weight; reward

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)

class Denoiser(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.time = nn.Embedding(steps, 12)
        self.inp, self.out = nn.Linear(2, 12), nn.Linear(12, 2)

    def forward(self, x, t):
        return self.out(F.silu(self.inp(x) + self.time(t)))

STEPS = 4
abar = torch.linspace(0.99, 0.3, STEPS + 1)
denoiser = Denoiser(STEPS + 1)
opt = torch.optim.SGD(denoiser.parameters(), lr=0.02)

def ddim_sample(n):
    x = torch.randn(n, 2)
    t = torch.full((n,), STEPS)
    for _ in range(STEPS):
        eps = checkpoint(denoiser, x, t, use_reentrant=False)  # <- saves
        a, a_prev = abar[t, None], abar[t - 1, None]
        x0 = (x - (1 - a).sqrt() * eps) / a.sqrt()
        x = a_prev.sqrt() * x0 + (1 - a_prev).sqrt() * eps
        t -= 1  # <- writes
    return x

# %% check
for it in range(2):
    reward = -(ddim_sample(8) - 1).pow(2).sum(1).mean()
    opt.zero_grad()
    (-reward).backward()
    opt.step()
