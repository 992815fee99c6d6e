"""A temporal graph network carries its node memory from one event batch to the next."""
# kind: graph-reused
# compare: update.weight; link.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

update, link = nn.Linear(7, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*update.parameters(), *link.parameters()], lr=0.05)
events = [(torch.randn(6, 3), torch.rand(6, 1).round()) for _ in range(4)]
bank = {"memory": torch.zeros(6, 4), "clock": 0}

# %% check
for msg, happened in events:
    bank["memory"] = torch.tanh(update(torch.cat([bank["memory"], msg], 1)))
    bank["clock"] += 1
    loss = F.binary_cross_entropy_with_logits(link(bank["memory"]), happened)
    opt.zero_grad()
    loss.backward()
    opt.step()
    bank["memory"] = bank["memory"].detach()
