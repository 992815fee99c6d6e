"""An initialiser passed to Module.apply draws straight into the parameters."""
# kind: leaf-write
# compare: net[0].weight; net[2].bias; net[0].weight.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
x = torch.randn(5, 3)

@torch.no_grad()
def init(module):
    if isinstance(module, nn.Linear):
        module.weight.normal_(0, 0.5)
        module.bias.zero_()

# %% check
net.apply(init)
net(x).pow(2).mean().backward()
