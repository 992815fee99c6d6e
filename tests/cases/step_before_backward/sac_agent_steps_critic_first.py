"""A soft actor-critic agent builds both losses in update() and steps the critic first."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: agent.actor.weight; agent.q[0].weight; agent.q[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Agent:
    def __init__(self):
        self.actor = nn.Linear(3, 1)
        self.q = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        self.actor_opt = torch.optim.SGD(self.actor.parameters(), lr=0.2)
        self.q_opt = torch.optim.SGD(self.q.parameters(), lr=0.2)

    def update(self, state, action, target):
        dist = torch.distributions.Normal(self.actor(state), 0.5)
        proposal = dist.rsample()
        value = self.q(torch.cat([state, proposal], 1))  # <- saves
        actor_loss = (0.2 * dist.log_prob(proposal) - value).mean()
        q_loss = F.mse_loss(self.q(torch.cat([state, action], 1)), target)
        self.q_opt.zero_grad()
        q_loss.backward()
        self.q_opt.step()  # <- writes
        self.actor_opt.zero_grad()
        actor_loss.backward()
        self.actor_opt.step()

agent = Agent()

# %% check
for _ in range(2):
    agent.update(torch.randn(8, 3), torch.randn(8, 1), torch.randn(8, 1))
