# kind: graph-reused
# compare: net.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Linear(3,1); opt = torch.optim.SGD(net.parameters(), .1); X = torch.randn(4,5,3); Y = torch.randn(4,5,1)
# %% check
for epoch in range(3):
    opt.zero_grad()
    loss = 0
    for x, y in zip(X, Y):
        loss += F.mse_loss(net(x), y)
    loss.backward()
    opt.step()
