"""Data-dependent initialisation inside forward: a no_grad around the whole method would stop training."""
# kind: leaf-write
# compare: flow[0].weight; flow[0].bias; flow[1].loc; flow[1].scale

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc, self.scale, self.ready = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3)), False
    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.loc.copy_(-x.mean(0))
                self.scale.copy_(1 / x.std(0))
            self.ready = True
        return (x + self.loc) * self.scale
flow = nn.Sequential(nn.Linear(3, 3), ActNorm())
opt = torch.optim.SGD(flow.parameters(), lr=0.05)
data = torch.randn(3, 6, 3)

# %% check
for x in data:
    loss = F.mse_loss(flow(x), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
