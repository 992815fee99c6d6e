"""One output of a network is edited before the loss while the other was computed from it."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.linear.weight.grad; loss

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 4)

    def forward(self, features):
        score = self.linear(features)
        margin = score**2 - 1  # <- saves
        return score, margin


net = TwoHeads()
features, label = torch.randn(5, 6), torch.tensor([0, 3, 1, 1, 2])
blend = 2.0

# %% check
score, margin = net(features)
pick = torch.arange(len(label))
score[pick, label] = (blend * score[pick, label] + margin[pick, label]) / (1 + blend)  # <- writes
loss = F.cross_entropy(score, label)
loss.backward()
