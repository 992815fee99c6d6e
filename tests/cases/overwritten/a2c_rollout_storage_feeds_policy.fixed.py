"""A2C that keeps log-probs from acting, with observations read from preallocated rollout storage."""
# kind: saved-modified
# compare: policy.body[0].weight; policy.pi.weight.grad; policy.v.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Categorical
torch.manual_seed(0)

T, N = 4, 3

class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 16), nn.Tanh())
        self.pi, self.v = nn.Linear(16, 2), nn.Linear(16, 1)

    def act(self, obs):
        h = self.body(obs)
        dist = Categorical(logits=self.pi(h))
        action = dist.sample()
        return action, dist.log_prob(action), self.v(h).squeeze(-1)

class Rollouts:
    def __init__(self):
        self.obs = torch.zeros(T + 1, N, 5)
        self.rewards = torch.zeros(T, N)

    def insert(self, t, obs, reward):
        self.obs[t + 1].copy_(obs)
        self.rewards[t].copy_(reward)

def env_step(obs, action):
    nxt = 0.9 * obs + 0.2 * (action[:, None] - 0.5)
    return nxt, -nxt.abs().mean(1)

policy, rollouts = Policy(), Rollouts()
optimizer = torch.optim.RMSprop(policy.parameters(), lr=7e-3, eps=1e-5)

# %% check
for update in range(2):
    rollouts.obs[0] = torch.randn(N, 5)
    log_probs, values = [], []
    for t in range(T):
        action, log_prob, value = policy.act(rollouts.obs[t].clone())
        rollouts.insert(t, *env_step(rollouts.obs[t], action))
        log_probs.append(log_prob)
        values.append(value)
    returns = rollouts.rewards.flip(0).cumsum(0).flip(0)
    advantage = returns - torch.stack(values)
    loss = (-(torch.stack(log_probs) * advantage.detach()).mean()
            + 0.5 * advantage.pow(2).mean())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
    optimizer.step()
