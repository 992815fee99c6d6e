# kind: leaf-write
# rewrite: choice
# set: aimed at the rules
# compare: pos
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
pos = nn.Parameter(torch.randn(8, 4))
m = mlp()
opt = torch.optim.SGD([pos, *m.parameters()], lr=0.1)
class Trainer:
    def compute(self, x):
        h = pos
        h += x  # <- writes
        self.loss = F.mse_loss(m(h), Y)
t = Trainer()
t.compute(X)
t.loss.backward()
opt.step()
