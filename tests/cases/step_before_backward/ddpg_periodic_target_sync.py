"""Actor-critic whose target network is copied every 20 steps, just after the critic's step."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: critic[0].weight; target[0].weight; actor.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import copy
actor = nn.Linear(3, 1)
critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
target = copy.deepcopy(critic)
opt_a = torch.optim.SGD(actor.parameters(), lr=0.05)
opt_c = torch.optim.SGD(critic.parameters(), lr=0.05)
s, a, r, s2 = torch.randn(16, 3), torch.randn(16, 1), torch.randn(16, 1) + 1, torch.randn(16, 3)

# %% check
for step in range(1, 46):
    with torch.no_grad():
        y = r + 0.9 * target(torch.cat([s2, actor(s2)], 1))
    critic_loss = F.mse_loss(critic(torch.cat([s, a], 1)), y)
    actor_loss = -critic(torch.cat([s, actor(s)], 1)).mean()  # <- saves
    opt_c.zero_grad()
    critic_loss.backward()
    opt_c.step()  # <- writes
    if step % 20 == 0:
        target.load_state_dict(critic.state_dict())
    opt_a.zero_grad()
    actor_loss.backward()
    opt_a.step()
