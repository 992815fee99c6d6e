"""A recurrence on one buffer that only adds and scales by a number, so nothing of it is saved."""
# kind: safe
# compare: reward_model.weight.grad; returns

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

reward_model = nn.Linear(3, 1)
states = torch.randn(5, 3)

# %% check
returns = reward_model(states).squeeze(1)
for t in reversed(range(4)):
    returns[t] += 0.9 * returns[t + 1]
returns.pow(2).mean().backward()
