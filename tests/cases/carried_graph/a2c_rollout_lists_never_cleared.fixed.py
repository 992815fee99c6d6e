"""The lists of log-probabilities and values are not emptied between episodes."""
# kind: graph-reused
# compare: actor.weight; actor.bias; critic.weight; critic.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

actor, critic = nn.Linear(3, 2), nn.Linear(3, 1)
opt = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.1)
episodes = torch.randn(3, 4, 3)

# %% check
log_probs, values, rewards = [], [], []
for states in episodes:
    log_probs, values, rewards = [], [], []
    for s in states:
        dist = torch.distributions.Categorical(logits=actor(s))
        a = dist.sample()
        log_probs.append(dist.log_prob(a))
        values.append(critic(s))
        rewards.append(float(s[a]))
    advantage = torch.tensor(rewards) - torch.cat(values)
    loss = -(torch.stack(log_probs) * advantage.detach()).sum() + advantage.pow(2).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
