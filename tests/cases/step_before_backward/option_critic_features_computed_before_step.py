"""The next state's features are computed before the update and used for the next step's policy."""
# kind: saved-modified
# rewrite: fix
# verify: no reference
# compare: agent.trunk[2].weight; agent.pi.weight; agent.q.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU())
        self.pi, self.q = nn.Linear(6, 2), nn.Linear(6, 1)
    def features(self, obs):
        return self.trunk(obs)  # <- saves
    def act(self, feats):
        dist = torch.distributions.Categorical(logits=self.pi(feats))
        a = dist.sample()
        return a.item(), dist.log_prob(a), dist.entropy()

def env_step(obs, a):
    return torch.tanh(obs.roll(1) + a - 0.5), float(a == (obs[0] > 0))

agent = Agent()
optim = torch.optim.RMSprop(agent.parameters(), lr=0.01)

# %% check
steps = 0
for episode in range(2):
    obs = torch.randn(4)
    feats = agent.features(obs)
    for t in range(5):
        action, logp, entropy = agent.act(feats)
        nxt, reward = env_step(obs, action)
        feats = agent.features(nxt)
        if steps > 1:
            value = agent.q(agent.features(obs))
            loss = -logp * (reward - value.detach()) - 0.01 * entropy
            if steps % 2 == 0:
                loss += (value - reward).pow(2)
            optim.zero_grad()
            loss.backward()
            optim.step()  # <- writes
        obs = nxt
        steps += 1
