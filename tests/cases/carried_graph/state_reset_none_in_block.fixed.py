# kind: graph-reused
# compare: rnn.weight_ih_l0
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
rnn = nn.LSTM(3,4); opt = torch.optim.SGD(rnn.parameters(), 0.1)
xs = torch.randn(8,5,2,3); ys = torch.randn(8,5,2,4); done = [0,0,1,0,0,0,1,0]
# %% check
state = None
for i in range(8):
    out, state = rnn(xs[i], state)
    state = tuple(s.detach() for s in state)
    if done[i]:
        state = None
    loss = F.mse_loss(out, ys[i])
    opt.zero_grad()
    loss.backward()
    opt.step()
