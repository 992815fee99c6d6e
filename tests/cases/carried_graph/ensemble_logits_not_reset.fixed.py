# kind: graph-reused
# compare: heads[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
heads = nn.ModuleList(nn.Linear(4,3) for _ in range(3)); opt = torch.optim.SGD(heads.parameters(), 0.1)
data = [(torch.randn(8,4), torch.randint(3,(8,))) for _ in range(4)]
# %% check
logits = torch.zeros(8,3)
for x, y in data:
    logits = torch.zeros(8,3)
    for head in heads:
        logits += head(x)
    loss = F.cross_entropy(logits / 3, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
