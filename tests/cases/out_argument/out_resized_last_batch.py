# kind: out-argument
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: w.grad
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
w = torch.randn(4, 1, requires_grad=True)
class Lin:
    def __init__(self): self.bufs = [torch.empty(7, 1)]
    def __call__(self, x):
        torch.mm(x, w, out=self.bufs[0])  # <- writes
        return self.bufs[0]
lin = Lin()
for x in X.split(7):
    lin(x).sum().backward()
