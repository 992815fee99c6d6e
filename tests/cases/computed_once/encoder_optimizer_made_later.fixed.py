# kind: graph-reused
# compare: enc.weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
enc = nn.Linear(3,4); head = nn.Linear(4,1); x, y = torch.randn(8,3), torch.randn(8,1)
# %% check
opt = torch.optim.SGD(head.parameters(), .1)
for epoch in range(6):
    if epoch == 3:
        opt = torch.optim.SGD([*enc.parameters(), *head.parameters()], .05)
    feats = enc(x).tanh()
    loss = F.mse_loss(head(feats), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
