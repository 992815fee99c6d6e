# kind: leaf-write
# compare: flat(m, enc)
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
m = mlp(); enc = nn.Linear(4, 4); opt = sgd(m, enc)
table = torch.randn(8, 4, requires_grad=True)
for i in range(3):
    z = enc(X)
    t = table.clone(); t[:2] = z[:2]
    loss = F.mse_loss(m(t), Y) + z.pow(2).mean()
    opt.zero_grad(); loss.backward(); opt.step()
