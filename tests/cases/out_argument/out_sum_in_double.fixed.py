# kind: out-argument
# compare: w.grad; torch.tensor(acc.element_size())
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
w = torch.randn(4, requires_grad=True)
acc = torch.empty(4, dtype=torch.float64)
acc = torch.sum(X * w, dim=0, dtype=torch.float64)
acc.dot(torch.ones(4, dtype=torch.float64)).backward()
