"""Coverage attention adds each step's weights to its coverage vector."""
# kind: saved-modified
# compare: att.score.weight.grad; att.cov.weight.grad; total

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Coverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.cov = nn.Linear(1, 4)
        self.score = nn.Linear(4, 1)

    def forward(self, memory, query, coverage):
        seen = self.cov(coverage.unsqueeze(-1))
        return self.score(torch.tanh(memory + query[:, None] + seen)).squeeze(-1).softmax(1)

att = Coverage()
memory, queries = torch.randn(2, 5, 4), torch.randn(3, 2, 4)

# %% check
coverage = torch.zeros(2, 5)
total = 0
for q in queries:
    a = att(memory, q, coverage)
    context = (a[..., None] * memory).sum(1)
    total = total + F.mse_loss(context, q)
    coverage = coverage + a
total.backward()
