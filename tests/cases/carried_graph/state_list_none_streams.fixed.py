# kind: graph-reused
# compare: flat(cell, head)
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
cell = nn.GRUCell(4, 5)
head = nn.Linear(5, 1)
opt = sgd(cell, head)
states = [None, None]
for i in range(6):
    s = i % 2
    states[s] = cell(X, states[s])
    loss = F.mse_loss(head(states[s]), Y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    states[s] = states[s].detach()
