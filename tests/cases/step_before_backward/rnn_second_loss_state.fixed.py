# kind: saved-modified
# compare: rnn.weight_hh
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
rnn = nn.RNNCell(3,4); o1 = torch.optim.SGD(rnn.parameters(), .1); xs = torch.randn(4,2,3)
# %% check
for epoch in range(3):
    h = torch.zeros(2,4)
    for x in xs:
        h = rnn(x, h)
    l1 = h[:,0].pow(2).mean()
    l2 = (h[:,1]-1).pow(2).mean()
    o1.zero_grad()
    l1.backward(retain_graph=True)
    o1.step()
    h = torch.zeros(2,4)
    for x in xs: h = rnn(x, h)
    l2 = (h[:,1]-1).pow(2).mean()
    o1.zero_grad()
    l2.backward()
    o1.step()
