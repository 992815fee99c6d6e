"""PPO's clipped objective, with the ratio clipped by clamp_."""
# kind: saved-modified
# compare: policy[0].weight; policy[0].bias; policy[2].weight; policy[2].bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
opt = torch.optim.SGD(policy.parameters(), lr=0.8)
obs, actions, adv = torch.randn(12, 4), torch.randint(0, 3, (12,)), torch.randn(12)
with torch.no_grad():
    old_logp = torch.distributions.Categorical(logits=policy(obs)).log_prob(actions)

# %% check
for epoch in range(5):
    dist = torch.distributions.Categorical(logits=policy(obs))
    ratio = torch.exp(dist.log_prob(actions) - old_logp)
    surr1 = ratio * adv
    surr2 = ratio.clamp(0.9, 1.1) * adv
    loss = -torch.min(surr1, surr2).mean() - 0.01 * dist.entropy().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
