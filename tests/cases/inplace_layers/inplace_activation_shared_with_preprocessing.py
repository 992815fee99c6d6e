"""One in-place activation module serves the network and a caller that ignores its result."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias; table

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

act = nn.LeakyReLU(0.1, inplace=True)
net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
table, y = torch.randn(3, 5, 3), torch.randn(5, 3)
def rectify_next(i):
    if i + 1 < len(table):
        act(table[i + 1])

# %% check
for i in range(3):
    h = torch.tanh(net(table[i]))  # <- saves
    loss = F.mse_loss(act(h), y)  # <- writes
    opt.zero_grad()
    loss.backward()
    opt.step()
    rectify_next(i)
