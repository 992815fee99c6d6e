# kind: leaf-write
# compare: A; B
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
lin = nn.Linear(4,4); A = nn.Parameter(torch.randn(2,4)*.3); B = nn.Parameter(torch.randn(4,2)*.3)
opt = torch.optim.SGD([A,B], .1); x = torch.randn(8,4); y = torch.randn(8,4)
# %% check
for i in range(4):
    loss = F.mse_loss(F.linear(x, lin.weight + B @ A, lin.bias), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
