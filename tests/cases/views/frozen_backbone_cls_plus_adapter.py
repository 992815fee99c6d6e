"""First-token features of a frozen backbone, with a trained adapter added on."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: backbone[0].weight; adapter.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6))
        self.adapter = nn.Linear(2, 6)
        self.head = nn.Linear(6, 2)

    def forward(self, tokens, meta):
        with torch.no_grad():
            cls = self.backbone(tokens)[:, 0]
        cls += self.adapter(meta)  # <- writes
        return self.head(cls)

net = Net()
backbone, adapter = net.backbone, net.adapter
opt = torch.optim.SGD(net.parameters(), lr=0.2)
tokens, meta, y = torch.randn(8, 5, 4), torch.randn(8, 2), torch.randint(0, 2, (8,))

# %% check
for step in range(3):
    loss = F.cross_entropy(net(tokens, meta), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
