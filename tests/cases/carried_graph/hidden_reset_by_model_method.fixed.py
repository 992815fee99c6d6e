# kind: graph-reused
# compare: model.rnn.weight_hh
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(s):
        super().__init__(); s.rnn = nn.GRUCell(3,4); s.h = None
    def forward(s, x, last):
        out = s.rnn(x, s.h)
        s.h = None if last else out
        return out
model = Net(); opt = torch.optim.SGD(model.parameters(), .1); xs = torch.randn(8,2,3); ys = torch.randn(8,2,4)
# %% check
for t in range(8):
    loss = F.mse_loss(model(xs[t], t % 4 == 3), ys[t])
    opt.zero_grad()
    loss.backward()
    if model.h is not None: model.h = model.h.detach()
    opt.step()
