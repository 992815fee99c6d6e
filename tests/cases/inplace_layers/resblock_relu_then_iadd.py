"""Residual block whose branch ends in a ReLU and is then added to in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net[0].weight.grad; net[1].expand.conv.weight.grad; net[2].squeeze.conv.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class ConvUnit(nn.Module):
    def __init__(self, c_in, c_out, k):
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, k, padding=k // 2, bias=False)
        self.norm = nn.BatchNorm2d(c_out)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.norm(self.conv(x))
        return self.act(x)  # <- saves

class Bottleneck(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.squeeze = ConvUnit(c, c // 2, 1)
        self.expand = ConvUnit(c // 2, c, 3)

    def forward(self, x):
        out = self.expand(self.squeeze(x))
        out += x  # <- writes
        return out

net = nn.Sequential(nn.Conv2d(3, 8, 3), Bottleneck(8), Bottleneck(8),
                    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
images, labels = torch.randn(6, 3, 8, 8), torch.randint(0, 4, (6,))

# %% check
net.train()
loss = F.cross_entropy(net(images), labels)
loss.backward()
