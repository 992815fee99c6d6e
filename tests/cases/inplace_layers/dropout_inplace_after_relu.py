"""Classifier head with ReLU and Dropout both set to inplace inside one Sequential."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: clf.body[0].weight; clf.fc.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Classifier(nn.Module):
    def __init__(self, width=24, p=0.3):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(10, width),
            nn.ReLU(inplace=True),
            nn.Dropout(p, inplace=True),    # saves memory
        )
        self.fc = nn.Linear(width, 3)

    def forward(self, x):
        hidden = self.body(x)  # <- saves, writes
        return self.fc(hidden)

clf = Classifier()
opt = torch.optim.SGD(clf.parameters(), lr=0.1, momentum=0.9)
batches = [(torch.randn(8, 10), torch.randint(0, 3, (8,))) for _ in range(3)]

# %% check
clf.train()
for xb, yb in batches:
    opt.zero_grad()
    loss = F.cross_entropy(clf(xb), yb)
    loss.backward()
    opt.step()
