"""Glow-style flow with data-dependent ActNorm init, checkpointed couplings and an in-place log-determinant."""
# kind: safe
# compare: steps[0].log_scale; steps[1].net[0].weight.grad; nll

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)

class FlowStep(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(d))
        self.log_scale = nn.Parameter(torch.zeros(d))
        self.net = nn.Sequential(nn.Linear(d // 2, 10), nn.ReLU(inplace=True), nn.Linear(10, d))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x, log_det):
        if not self.ready:
            self.loc.data.copy_(-x.detach().mean(0))
            self.log_scale.data.copy_(-x.detach().std(0).log())
            self.ready.fill_(True)
        x = (x + self.loc) * self.log_scale.exp()
        log_det += self.log_scale.sum()
        a, b = x.chunk(2, dim=1)
        s, t = checkpoint(self.net, a, use_reentrant=False).chunk(2, dim=1)
        s = torch.tanh(s)
        y = torch.empty_like(x)
        y[:, :a.shape[1]] = b * s.exp() + t
        y[:, a.shape[1]:] = a
        log_det += s.sum(1)
        return y

steps = nn.ModuleList(FlowStep(4) for _ in range(3))
opt = torch.optim.Adamax(steps.parameters(), lr=0.01)
pixels = torch.randint(16, (3, 12, 4))

# %% check
for batch in pixels:
    z = batch.float()
    z += torch.rand_like(z)
    z /= 16
    log_det = torch.zeros(len(z))
    for step in steps:
        z = step(z, log_det)
    nll = (0.5 * z.pow(2).sum(1) - log_det).mean()
    opt.zero_grad()
    nll.backward()
    opt.step()
