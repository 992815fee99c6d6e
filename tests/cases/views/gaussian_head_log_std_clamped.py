"""A Gaussian head splits its output and clamps the log standard deviation."""
# kind: view-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: head.weight; head.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

head = nn.Linear(3, 4)
opt = torch.optim.SGD(head.parameters(), lr=0.05)
obs, act = 2 * torch.randn(6, 3), torch.randn(6, 2)

# %% check
for step in range(3):
    mean, log_std = head(obs).split(2, dim=-1)
    log_std.clamp_(-0.5, 0.5)  # <- writes
    nll = -torch.distributions.Normal(mean, log_std.exp()).log_prob(act).mean()
    opt.zero_grad()
    nll.backward()
    opt.step()
