"""Attention pooling zeroes the padding after the softmax and renormalises."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.emb.weight; net.score.weight; net.fc.weight; net.fc.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.score, self.fc = nn.Embedding(7, 4), nn.Linear(4, 1, bias=False), nn.Linear(4, 2)
    def forward(self, tokens):
        e = self.emb(tokens)
        att = F.softmax(self.score(e).squeeze(-1), dim=1)  # <- saves
        att.masked_fill_(tokens == 0, 0.0)  # <- writes
        att = att / att.sum(1, keepdim=True)
        return self.fc((att.unsqueeze(-1) * e).sum(1))
net = Pool()
opt = torch.optim.SGD(net.parameters(), lr=0.3)
tokens, labels = torch.tensor([[3, 1, 0, 0], [2, 5, 6, 0], [4, 4, 1, 2]]), torch.tensor([0, 1, 0])

# %% check
for epoch in range(3):
    loss = F.cross_entropy(net(tokens), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
