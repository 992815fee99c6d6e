"""An expanded start point works for the first batch of one and overlaps for the larger ones."""
# kind: overlap-write
# compare: net.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
batches = [(torch.randn(n, 3), torch.randn(n, 2)) for n in (1, 4, 3)]

def endpoint(x):
    pos = torch.tensor([0.5, -0.5]).repeat(len(x), 1)
    for scale in (1.0, 0.5):
        pos += scale * net(x)
    return pos

# %% check
for x, goal in batches:
    loss = F.mse_loss(endpoint(x), goal)
    opt.zero_grad()
    loss.backward()
    opt.step()
