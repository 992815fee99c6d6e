# kind: graph-reused
# rewrite: no fix
# set: aimed at the rules
# compare: flat(cell, head); h0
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
h0 = torch.zeros(8, 5, requires_grad=True)
opt = torch.optim.SGD([h0, *cell.parameters(), *head.parameters()], lr=0.1)
h = torch.zeros(8, 5)
for i in range(8):
    h = cell(X + i, h)  # <- saves
    loss = F.mse_loss(head(h), Y)
    if i % 3 == 2:
        h = h0
    opt.zero_grad()
    loss.backward()
    opt.step()
