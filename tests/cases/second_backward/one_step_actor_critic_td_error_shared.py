"""A one-step actor-critic uses the same TD error in both losses."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: agent.pi[0].weight; agent.v[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

class Agent:
    def __init__(self):
        self.pi, self.v = mlp(3, 2), mlp(3, 1)
        self.pi_opt = torch.optim.SGD(self.pi.parameters(), lr=0.1)
        self.v_opt = torch.optim.SGD(self.v.parameters(), lr=0.1)

    def learn(self, s, reward, s_next):
        dist = torch.distributions.Categorical(logits=self.pi(s))
        action = dist.sample()
        target = reward[action] + 0.9 * self.v(s_next).detach()
        delta = target - self.v(s)  # <- saves
        self.pi_opt.zero_grad()
        (-dist.log_prob(action) * delta).sum().backward()
        self.pi_opt.step()
        self.v_opt.zero_grad()
        delta.pow(2).sum().backward()
        self.v_opt.step()

agent = Agent()
states, rewards = torch.randn(5, 3), torch.randn(4, 2)

# %% check
for i in range(4):
    agent.learn(states[i], rewards[i], states[i + 1])
