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
def train_step(x, y):
    h = pos
    h += x  # <- writes
    loss = F.mse_loss(m(h), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
train_step(X, Y)
train_step(X, Y)
