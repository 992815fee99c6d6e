"""Each layer attends to its own output on the segment before, as in Transformer-XL."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: net.layers[0].weight; net.layers[1].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class XL(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, mems):
        new = []
        for layer, m in zip(self.layers, mems):
            keys = torch.cat([m, x])
            x = torch.tanh(layer((x @ keys.T).softmax(-1) @ keys))  # <- saves
            new.append(x)
        return x, new

net = XL()
opt = torch.optim.SGD(net.parameters(), lr=0.5)
segments = torch.randn(3, 5, 4)

# %% check
mems = [torch.zeros(0, 4)] * 2
for seg in segments:
    out, mems = net(seg, mems)
    opt.zero_grad()
    F.mse_loss(out[:-1], seg[1:]).backward()
    opt.step()
