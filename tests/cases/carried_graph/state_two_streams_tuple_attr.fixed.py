# kind: graph-reused
# compare: flat(net)
# %% setup
import torch, torch.nn as nn, torch.nn.functional as F
torch.manual_seed(0)
X, Y = torch.randn(8, 4), torch.randn(8, 1)
def flat(*ms): return torch.cat([p.detach().flatten() for m in ms for p in m.parameters()])
def mlp(i=4, o=1): return nn.Sequential(nn.Linear(i, 6), nn.Tanh(), nn.Linear(6, o))
def sgd(*ms): return torch.optim.SGD([p for m in ms for p in m.parameters()], lr=0.1)
# %% check
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 5)
        self.out = nn.Linear(5, 1)
        self.states = {}
    def forward(self, x, key):
        self.states[key] = self.cell(x, self.states.get(key))
        return self.out(self.states[key][0])
net = Net()
opt = sgd(net)
for key in ["a", "a", "a", "b", "b", "b"]:
    loss = F.mse_loss(net(X, key), Y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    net.states[key] = tuple(s.detach() for s in net.states[key])
