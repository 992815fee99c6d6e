# kind: leaf-write
# rewrite: choice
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
m = nn.Linear(4, 1)
opt = sgd(m)
for task in range(3):
    fast = list(m.parameters())
    for k in range(2):
        grads = torch.autograd.grad(F.mse_loss(F.linear(X[:4], *fast), Y[:4]), fast)
        for j in range(len(fast)):
            fast[j] -= 0.1 * grads[j]  # <- writes
    opt.zero_grad()
    F.mse_loss(F.linear(X[4:], *fast), Y[4:]).backward()
    opt.step()
