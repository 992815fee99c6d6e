"""Link predictor that projects the whole entity table and then looks rows up with max_norm."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: kg.entities.weight.grad; kg.project.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class LinkModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.entities = nn.Embedding(15, 6, max_norm=1.0)
        self.relations = nn.Embedding(3, 6)
        self.project = nn.Linear(6, 6, bias=False)

    def forward(self, head, rel):
        candidates = self.project(self.entities.weight)  # <- saves
        query = self.entities(head) + self.relations(rel)  # <- writes
        return query @ candidates.T

kg = LinkModel()
heads, tails = torch.randint(0, 15, (2, 8))
rels = torch.randint(0, 3, (8,))

# %% check
scores = kg(heads, rels)
loss = F.cross_entropy(scores, tails)
loss.backward()
