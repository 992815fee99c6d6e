"""One noise buffer is redrawn for each of two views, with dropout drawing in between."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net[0].weight; net[0].bias; net[2].weight; net[2].bias; sigma; noise

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.3), nn.Linear(5, 2))
sigma = nn.Parameter(torch.full((3,), 0.5))
opt = torch.optim.SGD([sigma, *net.parameters()], lr=0.2)
x, noise = torch.randn(6, 3), torch.empty(6, 3)
def view():
    noise.normal_()  # <- writes
    return net(x + sigma * noise)  # <- saves

# %% check
for step in range(3):
    loss = F.mse_loss(view(), view())
    opt.zero_grad()
    loss.backward()
    opt.step()
