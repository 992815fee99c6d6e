# kind: leaf-write
# compare: token
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
emb = nn.Embedding(6,3); head = nn.Linear(3,1); token = nn.Parameter(torch.randn(3))
opt = torch.optim.SGD([token, *head.parameters()], .1); ids = torch.tensor([5,1,2]); y = torch.randn(3,1)
# %% check
for i in range(4):
    table = torch.cat([emb.weight[:5], token[None]])
    loss = F.mse_loss(head(table[ids]), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
