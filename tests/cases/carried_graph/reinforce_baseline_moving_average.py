"""A policy gradient's moving baseline is built from a reward with an entropy bonus."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: policy.weight; baseline

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

policy = nn.Linear(3, 4)
opt = torch.optim.SGD(policy.parameters(), lr=0.3)
contexts, payout = torch.randn(4, 8, 3), torch.tensor([0.0, 1.0, 0.3, -1.0])

# %% check
baseline = torch.tensor(0.0)
for ctx in contexts:
    logp = policy(ctx).log_softmax(1)  # <- saves
    arm = torch.multinomial(logp.exp(), 1)
    entropy = -(logp.exp() * logp).sum(1)  # <- saves
    reward = payout[arm[:, 0]] + 0.1 * entropy
    loss = -(logp.gather(1, arm)[:, 0] * (reward.detach() - baseline)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    baseline = 0.8 * baseline + 0.2 * reward.mean()
