"""A context manager copies EMA weights into the model for a reference pass, between forward and backward."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net[0].weight; net[2].weight; ema.shadow[0]; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from contextlib import contextmanager

class EMA:
    def __init__(self, model):
        self.shadow = [p.detach().clone() * 0.9 for p in model.parameters()]
    @torch.no_grad()
    def update(self, model):
        torch._foreach_lerp_(self.shadow, list(model.parameters()), 0.1)
    @contextmanager
    def applied(self, model):
        kept = [p.detach().clone() for p in model.parameters()]
        with torch.no_grad():
            for p, s in zip(model.parameters(), self.shadow):
                p.copy_(s)  # <- writes
        try:
            yield
        finally:
            with torch.no_grad():
                for p, k in zip(model.parameters(), kept):
                    p.copy_(k)  # <- writes

net = nn.Sequential(nn.Linear(4, 6), nn.SiLU(), nn.Linear(6, 2))
ema, opt = EMA(net), torch.optim.SGD(net.parameters(), lr=0.2)
data = [(torch.randn(5, 4), torch.randn(5, 2)) for _ in range(3)]

# %% check
for x, y in data:
    pred = net(x)  # <- saves
    with ema.applied(net), torch.no_grad():
        reference = net(x)
    loss = F.mse_loss(pred, y) + F.mse_loss(pred, reference)
    opt.zero_grad()
    loss.backward()
    opt.step()
    ema.update(net)
