"""Two-layer graph attention network with a hand-written softmax over incoming edges."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.gat1.lin.weight; net.gat1.att.grad; net.gat2.att

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def edge_softmax(score, dst, num_nodes):
    alpha = (score - score.detach().max()).exp()  # <- saves
    denom = score.new_zeros(num_nodes).scatter_add_(0, dst, alpha)
    alpha /= denom[dst] + 1e-16  # <- writes
    return alpha

class GATLayer(nn.Module):
    def __init__(self, d_in, d_out):
        super().__init__()
        self.lin = nn.Linear(d_in, d_out, bias=False)
        self.att = nn.Parameter(torch.randn(2 * d_out) * 0.5)

    def forward(self, x, edge_index):
        src, dst = edge_index
        h = self.lin(x)
        score = F.leaky_relu(torch.cat([h[src], h[dst]], 1) @ self.att, 0.2)
        alpha = edge_softmax(score, dst, len(x))
        return torch.zeros_like(h).index_add_(0, dst, alpha[:, None] * h[src])

class GAT(nn.Module):
    def __init__(self):
        super().__init__()
        self.gat1, self.gat2 = GATLayer(5, 8), GATLayer(8, 3)

    def forward(self, x, edge_index):
        return self.gat2(F.elu(self.gat1(x, edge_index)), edge_index)

feats, labels = torch.randn(10, 5), torch.randint(3, (10,))
edge_index = torch.cat([torch.randint(10, (2, 24)), torch.arange(10).repeat(2, 1)], 1)
train_mask = torch.arange(10) < 7
net = GAT()
opt = torch.optim.SGD(net.parameters(), lr=0.3, weight_decay=5e-4)

def train():
    net.train()
    opt.zero_grad()
    loss = F.cross_entropy(net(feats, edge_index)[train_mask], labels[train_mask])
    loss.backward()
    opt.step()
    return loss.item()

# %% check
history = [train() for epoch in range(3)]
