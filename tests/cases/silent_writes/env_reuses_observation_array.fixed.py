"""REINFORCE on an environment that returns the same NumPy state array from every step."""
# kind: silent-write
# compare: policy.weight.grad; loss

# %% setup
import numpy as np
import torch
import torch.nn as nn
torch.manual_seed(0)

class Corridor:
    def __init__(self):
        self.state = np.array([0.5, -0.5], dtype=np.float32)

    def step(self, action):
        self.state = self.state.copy()
        self.state[action] += 0.5
        return self.state, float(self.state[0])

env, policy = Corridor(), nn.Linear(2, 2)

# %% check
obs, loss = env.state, 0
for t in range(4):
    logits = policy(torch.as_tensor(obs))
    dist = torch.distributions.Categorical(logits=logits)
    action = dist.sample()
    obs, reward = env.step(action.item())
    loss = loss - dist.log_prob(action) * reward
loss.backward()
