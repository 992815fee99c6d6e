# kind: saved-modified
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: flat(m)
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
m = mlp()
opt = sgd(m)
F.mse_loss(m(X), Y).backward()
for i in range(4):
    loss = F.mse_loss(m(X), Y)  # <- saves
    opt.step()  # <- writes
    loss.backward()
    pass
    opt.zero_grad()
