# kind: saved-modified
# rewrite: no fix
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
m = mlp(4, 2)
opt = sgd(m)
def batches():
    for i in range(20): yield X + i * 0.1
it = batches()
for i in range(3):
    out = m(next(it))  # <- saves
    l1 = F.mse_loss(out[:, :1], Y)
    l2 = F.mse_loss(out[:, 1:], -Y)
    opt.zero_grad()
    l1.backward(retain_graph=True)
    opt.step()  # <- writes
    pass
    opt.zero_grad()
    l2.backward()
    opt.step()
