# kind: graph-reused
# compare: model.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Linear(4,1); opt = torch.optim.SGD(model.parameters(), 0.1)
data = [(torch.randn(8,4), torch.randn(8,1)) for _ in range(3)]
# %% check
sq_err = 0
for epoch in range(4):
    sq_err = 0
    for x, y in data:
        sq_err = sq_err + ((model(x) - y)**2).sum()
    loss = torch.sqrt(sq_err / 24)
    opt.zero_grad()
    loss.backward()
    opt.step()
