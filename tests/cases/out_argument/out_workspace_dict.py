# kind: out-argument
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: w
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
w = torch.randn(4, 1, requires_grad=True)
opt = torch.optim.SGD([w], lr=0.1)
work = {"pred": torch.zeros(8, 1)}
for i in range(3):
    opt.zero_grad()
    for k in range(1, 3):
        torch.mm(X * k, w, out=work["pred"])  # <- writes
    F.mse_loss(work["pred"], Y).backward()
    opt.step()
