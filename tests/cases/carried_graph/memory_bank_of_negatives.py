"""Contrastive loss against a bank of all earlier keys."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: encoder.weight; len(bank)

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

encoder = nn.Linear(4, 3)
opt = torch.optim.SGD(encoder.parameters(), lr=0.1)
batches = torch.randn(5, 6, 4)

# %% check
bank = []
for x in batches:
    q = F.normalize(encoder(x), dim=1)
    k = F.normalize(encoder(x + 0.1 * torch.randn_like(x)), dim=1)  # <- saves
    logits = q @ torch.cat([k] + bank).T / 0.2
    loss = F.cross_entropy(logits, torch.arange(len(x)))
    bank.append(k)
    opt.zero_grad()
    loss.backward()
    opt.step()
