"""Actor-critic with one GradScaler for both optimizers."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: critic[0].weight; actor.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

actor = nn.Linear(3, 1)
critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt_a = torch.optim.SGD(actor.parameters(), lr=0.05)
opt_c = torch.optim.SGD(critic.parameters(), lr=0.2)
scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
s, a, y = torch.randn(16, 3), torch.randn(16, 1), torch.randn(16, 1) + 1

# %% check
for step in range(5):
    critic_loss = F.mse_loss(critic(torch.cat([s, a], 1)), y)
    actor_loss = -critic(torch.cat([s, actor(s)], 1)).mean()  # <- saves
    opt_c.zero_grad()
    scaler.scale(critic_loss).backward()
    scaler.step(opt_c)  # <- writes
    opt_a.zero_grad()
    scaler.scale(actor_loss).backward()
    scaler.step(opt_a)
    scaler.update()
