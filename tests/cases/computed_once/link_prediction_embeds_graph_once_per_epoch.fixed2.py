"""GCN link prediction that embeds the graph once per epoch and then steps on each batch of edges."""
# kind: graph-reused
# compare: gcn.w1.weight; gcn.w2.weight; gcn.w2.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Linear(6, 10), nn.Linear(10, 4)

    def forward(self, x, adj):
        return adj @ self.w2(torch.relu(adj @ self.w1(x)))

def bpr_loss(z, pairs):
    u, v = pairs.T
    negative = torch.randint(len(z), u.shape)
    return F.softplus((z[u] * (z[negative] - z[v])).sum(1)).mean()

edges = torch.randint(12, (18, 2))
adj = torch.eye(12)
adj[edges[:, 0], edges[:, 1]] = adj[edges[:, 1], edges[:, 0]] = 1
adj /= adj.sum(1, keepdim=True)
x = torch.randn(12, 6) * 3
gcn = GCN()
opt = torch.optim.SGD(gcn.parameters(), lr=0.3)

# %% check
for epoch in range(2):
    z = gcn(x, adj)
    loss = 0
    for pairs in edges.split(6):
        loss = loss + bpr_loss(z, pairs)
    opt.zero_grad()
    loss.backward()
    opt.step()
