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
w = torch.randn(4, requires_grad=True)
opt = torch.optim.SGD([w], lr=0.1)
class Scorer:
    def __init__(self):
        self.bufs = torch.zeros(8)
s = Scorer()
for i in range(3):
    torch.mv(X, w, out=s.bufs[:])  # <- writes
    loss = F.mse_loss(s.bufs, Y[:, 0]) + 0.01 * w.pow(2).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
