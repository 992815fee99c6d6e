"""DDPG step with a hand-written .data optimiser applied between the two backward calls."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: actor[0].weight.grad; actor[0].weight; critic[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

actor = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 2), nn.Tanh())
critic = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 1))
s, a, td_target = torch.randn(16, 4), torch.rand(16, 2), torch.randn(16, 1) + 2

def sgd(module, lr):
    for p in module.parameters():
        p.data.add_(p.grad, alpha=-lr)  # <- writes

# %% check
critic_loss = F.mse_loss(critic(torch.cat([s, a], 1)), td_target)
actor_loss = -critic(torch.cat([s, actor(s)], 1)).mean()  # <- saves

critic.zero_grad()
critic_loss.backward()
sgd(critic, 0.2)

actor.zero_grad()
actor_loss.backward()
sgd(actor, 0.2)
