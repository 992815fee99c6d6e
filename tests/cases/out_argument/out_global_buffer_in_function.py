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
buf = torch.zeros(8, 1)
def predict(x):
    torch.mm(x, w, out=buf)  # <- writes
    return buf
for i in range(3):
    F.mse_loss(predict(X + i), Y).backward()
