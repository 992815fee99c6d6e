"""Momentum-contrast model that pushes new keys into its negative queue inside forward."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.online.weight; model.slow.weight; model.queue; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Contrast(nn.Module):
    def __init__(self, dim=6, size=16):
        super().__init__()
        self.online = nn.Linear(10, dim)
        self.slow = nn.Linear(10, dim).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(size, dim), dim=1))
        self.cursor = 0

    @torch.no_grad()
    def push(self, keys):
        self.queue[self.cursor:self.cursor + len(keys)] = keys  # <- writes
        self.cursor = (self.cursor + len(keys)) % len(self.queue)

    def forward(self, view_a, view_b):
        q = F.normalize(self.online(view_a), dim=1)
        with torch.no_grad():
            for ps, po in zip(self.slow.parameters(), self.online.parameters()):
                ps.lerp_(po, 0.1)
            k = F.normalize(self.slow(view_b), dim=1)
        positive = (q * k).sum(1, keepdim=True)
        negative = q @ self.queue.detach().T  # <- saves
        self.push(k)
        return torch.cat([positive, negative], dim=1) / 0.2

model = Contrast()
opt = torch.optim.SGD(model.online.parameters(), lr=0.1)
data = torch.randn(3, 4, 10)
jitter = 0.1 * torch.randn(3, 4, 10)

# %% check
for x, j in zip(data, jitter):
    loss = F.cross_entropy(model(x + j, x - j), torch.zeros(4, dtype=torch.long))
    opt.zero_grad()
    loss.backward()
    opt.step()
