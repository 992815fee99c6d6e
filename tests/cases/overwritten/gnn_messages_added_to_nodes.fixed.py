"""A message-passing layer sums messages into the node features it has just activated."""
# kind: saved-modified
# compare: net.embed.weight; net.embed.bias; net.message.weight; net.message.bias; net.out.weight; net.out.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MPNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.message, self.out = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)
    def forward(self, x, edge_index):
        src, dst = edge_index
        h = torch.relu(self.embed(x))
        for _ in range(2):
            m = self.message(h[src])
            h = h.index_add(0, dst, m)
        return self.out(h)
net = MPNN()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1])
edge_index = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])

# %% check
for epoch in range(3):
    opt.zero_grad()
    F.cross_entropy(net(x, edge_index), y).backward()
    opt.step()
