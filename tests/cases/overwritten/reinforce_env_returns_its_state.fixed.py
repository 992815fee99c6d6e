"""A grid world hands out its own state tensor and moves it in the next step."""
# kind: saved-modified
# compare: policy.weight; policy.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Grid:
    moves = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]])
    def reset(self):
        self.pos = torch.tensor([0.5, -1.0])
        return self.pos
    def step(self, action):
        self.pos = self.pos + self.moves[action]
        return self.pos, -(self.pos - 2).abs().sum().item()
env, policy = Grid(), nn.Linear(2, 3)
opt = torch.optim.Adam(policy.parameters(), lr=0.05)

# %% check
for episode in range(3):
    state, log_probs, rewards = env.reset(), [], []
    for t in range(4):
        logits = policy(state)
        dist = torch.distributions.Categorical(logits=logits)
        action = dist.sample()
        state, reward = env.step(action.item())
        log_probs.append(dist.log_prob(action))
        rewards.append(reward)
    returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    loss = -(torch.stack(log_probs) * returns).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
