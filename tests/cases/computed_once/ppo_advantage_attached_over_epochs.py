"""PPO update that runs several epochs over advantages computed once."""
# kind: graph-reused
# rewrite: choice
# compare: policy[0].weight; value_net[0].weight; value_net[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

policy = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))
value_net = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.SGD([*policy.parameters(), *value_net.parameters()], lr=0.1)
states, actions = torch.randn(24, 5), torch.randint(0, 3, (24,))
returns = torch.randn(24) + 1

def log_prob(s, a):
    return torch.distributions.Categorical(logits=policy(s)).log_prob(a)

# %% check
with torch.no_grad():
    old_logp = log_prob(states, actions)
advantage = returns - value_net(states).squeeze(1)  # <- saves

for epoch in range(4):
    ratio = (log_prob(states, actions) - old_logp).exp()
    surrogate = torch.min(ratio * advantage,
                          ratio.clamp(0.8, 1.2) * advantage)
    value_loss = F.mse_loss(value_net(states).squeeze(1), returns)
    loss = -surrogate.mean() + 0.5 * value_loss
    opt.zero_grad()
    loss.backward()
    opt.step()
