"""Masked autoregressive flow fitted by reverse KL, so gradients pass through its sequential sampler."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: flow.made[0].weight; flow.made[2].weight.grad; kl

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MaskedLinear(nn.Linear):
    def __init__(self, mask):
        super().__init__(mask.shape[1], mask.shape[0])
        self.register_buffer("mask", mask.float())

    def forward(self, inp):
        return F.linear(inp, self.weight * self.mask, self.bias)  # <- saves

class MAF(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.dim = dim
        d_in, d_hid = torch.arange(dim), torch.arange(hidden) % (dim - 1)
        self.made = nn.Sequential(
            MaskedLinear(d_hid[:, None] >= d_in),
            nn.Tanh(),
            MaskedLinear(d_in.repeat(2)[:, None] > d_hid),
        )

    def rsample(self, n):
        u = torch.randn(n, self.dim)
        x = torch.zeros_like(u)
        log_q = -0.5 * u.pow(2).sum(1)
        for i in range(self.dim):
            mu, log_sigma = self.made(x).chunk(2, dim=1)
            x[:, i] = mu[:, i] + u[:, i] * log_sigma[:, i].exp()  # <- writes
            log_q -= log_sigma[:, i]
        return x, log_q

def banana_energy(x):
    return 0.5 * x[:, 0] ** 2 + (x[:, 1] - 0.5 * x[:, 0] ** 2) ** 2 + x[:, 2] ** 2

flow = MAF(3, 8)
opt = torch.optim.SGD(flow.parameters(), lr=0.02, momentum=0.9)

# %% check
for it in range(3):
    samples, log_q = flow.rsample(16)
    kl = (log_q + banana_energy(samples)).mean()
    opt.zero_grad()
    kl.backward()
    opt.step()
