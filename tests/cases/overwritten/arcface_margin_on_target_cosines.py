"""An angular margin head writes the margin into the cosines that acos saved."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: head.weight.grad; backbone.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class ArcHead(nn.Module):
    def __init__(self, dim, classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(classes, dim))

    def forward(self, feats, label):
        cos = F.linear(F.normalize(feats), F.normalize(self.weight))
        theta = cos.acos()  # <- saves
        rows = torch.arange(len(label))
        cos[rows, label] = torch.cos(theta[rows, label] + 0.3)  # <- writes
        return 8 * cos

backbone, head = nn.Linear(6, 8), ArcHead(8, 5)
faces, who = torch.randn(7, 6), torch.randint(0, 5, (7,))

# %% check
loss = F.cross_entropy(head(backbone(faces), who), who)
loss.backward()
