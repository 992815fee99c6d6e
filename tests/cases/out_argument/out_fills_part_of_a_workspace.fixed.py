"""Two products are written with out= into halves of a workspace that is read whole."""
# kind: out-argument
# compare: A; B

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

A, B = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(3, 2))
opt = torch.optim.SGD([A, B], lr=0.1)
x, y = torch.randn(2, 3), torch.randn(4, 2)

# %% check
for step in range(3):
    workspace = torch.zeros(4, 2)
    top = workspace[:2]
    top.copy_(torch.mm(x, A))
    if step > 0:
        workspace[2:] = torch.mm(x, B)
    loss = F.mse_loss(workspace, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
