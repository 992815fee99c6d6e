"""A REINFORCE agent never empties its list of log-probabilities between episodes."""
# kind: graph-reused
# rewrite: choice
# compare: agent.policy.weight

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class Agent:
    def __init__(self):
        self.policy = nn.Linear(3, 2)
        self.opt = torch.optim.SGD(self.policy.parameters(), lr=0.1)
        self.log_probs = []

    def act(self, obs):
        dist = torch.distributions.Categorical(logits=self.policy(obs))  # <- saves
        action = dist.sample()
        self.log_probs.append(dist.log_prob(action))  # <- saves
        return action.item()

    def update(self, episode_return):
        self.opt.zero_grad()
        (-episode_return * torch.stack(self.log_probs).sum()).backward()
        self.opt.step()

agent = Agent()

# %% check
for episode in torch.randn(3, 4, 3):
    agent.update(1 + sum(agent.act(obs) for obs in episode))
