"""A module whose encode() adds the input onto its positional table."""
# kind: leaf-write
# rewrite: choice
# compare: model.position; model.out.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.zeros(5, 4))
        self.out = nn.Linear(4, 2)

    def encode(self, x):
        h = self.position
        h += x  # <- writes
        return torch.tanh(h)

model = Tagger()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
sequences, tags = torch.randn(4, 5, 4), torch.randint(0, 2, (4, 5))

# %% check
for x, y in zip(sequences, tags):
    loss = F.cross_entropy(model.out(model.encode(x)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
