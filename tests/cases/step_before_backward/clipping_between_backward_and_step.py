"""Actor-critic with clipping, where the actor's loss would leak into the critic's clipped gradient."""
# kind: saved-modified
# rewrite: choice
# set: second blind set
# compare: actor.weight; actor.bias; critic[0].weight; critic[0].bias; critic[2].weight; critic[2].bias; torch.tensor(sorted(norms))

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

actor = nn.Linear(2, 1)
critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
opt_a, opt_c = torch.optim.SGD(actor.parameters(), lr=0.5), torch.optim.SGD(critic.parameters(), lr=0.5)
s, a, ret = torch.randn(8, 2), torch.randn(8, 1), torch.randn(8, 1) + 2
norms = []
def update(opt, loss, module):
    opt.zero_grad()
    loss.backward()
    norms.append(nn.utils.clip_grad_norm_(module.parameters(), 0.5).item())
    opt.step()  # <- writes

# %% check
for it in range(3):
    value_loss = F.mse_loss(critic(torch.cat([s, a], 1)), ret)
    policy_loss = -critic(torch.cat([s, actor(s)], 1)).mean()  # <- saves
    update(opt_c, value_loss, critic)
    update(opt_a, policy_loss, actor)
