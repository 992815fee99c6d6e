"""A Carlini-Wagner attack maps its variable to an image before the loop."""
# kind: graph-reused
# rewrite: choice
# set: second blind set
# compare: w

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

victim = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).requires_grad_(False)
clean = torch.rand(2, 6) * 0.8 + 0.1
w = torch.atanh(2 * clean - 1).requires_grad_()
opt = torch.optim.Adam([w], lr=0.1)

# %% check
adv = 0.5 * (torch.tanh(w) + 1)  # <- saves
for step in range(5):
    logits = victim(adv)
    loss = (adv - clean).pow(2).sum() + 3 * (logits[:, 0] - logits[:, 1]).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
