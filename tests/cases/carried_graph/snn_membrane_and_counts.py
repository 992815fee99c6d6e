# kind: graph-reused
# rewrite: choice
# set: aimed at the rules
# compare: fc.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
fc = nn.Linear(4,3); opt = torch.optim.SGD(fc.parameters(), .1)
data = [(torch.randn(5,8,4), torch.randint(3,(8,))) for _ in range(4)]
# %% check
mem = torch.zeros(8,3); counts = torch.zeros(8,3)
for x, y in data:
    for t in range(5):
        mem = 0.9 * mem + fc(x[t])
        counts = counts + torch.sigmoid(mem - 1)  # <- saves
    loss = F.cross_entropy(counts, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
