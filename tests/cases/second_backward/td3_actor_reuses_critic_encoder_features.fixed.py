"""TD3 with a shared encoder: the delayed actor update reuses the features of the critic update."""
# kind: graph-reused
# compare: agent.actor[0].weight; agent.encoder[0].weight; agent.q1[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import copy
torch.manual_seed(0)

def mlp(i, o, *tail):
    return nn.Sequential(nn.Linear(i, 12), nn.ReLU(), nn.Linear(12, o), *tail)

class TD3(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(7, 5, nn.Tanh()), mlp(5, 2, nn.Tanh())
        self.q1, self.q2 = mlp(7, 1), mlp(7, 1)

agent = TD3()
target = copy.deepcopy(agent).requires_grad_(False)
critic_opt = torch.optim.SGD(
    [*agent.encoder.parameters(), *agent.q1.parameters(), *agent.q2.parameters()], lr=0.1)
actor_opt = torch.optim.SGD(agent.actor.parameters(), lr=0.5)
replay = dict(s=torch.randn(64, 7), a=torch.rand(64, 2) * 2 - 1,
              r=torch.randn(64, 1) + 1, s2=torch.randn(64, 7))

def update_critic(feat, a, r, s2):
    with torch.no_grad():
        feat2 = target.encoder(s2)
        a2 = (target.actor(feat2) + (0.2 * torch.randn_like(a)).clamp_(-0.5, 0.5)).clamp_(-1, 1)
        sa2 = torch.cat([feat2, a2], 1)
        y = r + 0.99 * torch.min(target.q1(sa2), target.q2(sa2))
    sa = torch.cat([feat, a], 1)
    critic_opt.zero_grad()
    (F.mse_loss(agent.q1(sa), y) + F.mse_loss(agent.q2(sa), y)).backward()
    critic_opt.step()

def update_actor(feat):
    actor_opt.zero_grad()
    (-agent.q1(torch.cat([feat, agent.actor(feat)], 1)).mean()).backward()
    actor_opt.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), agent.parameters()):
            slow.lerp_(fast, 0.005)

# %% check
for step in range(1, 5):
    idx = torch.randint(64, (16,))
    s, a, r, s2 = (v[idx] for v in replay.values())
    feat = agent.encoder(s)
    update_critic(feat, a, r, s2)
    if step % 2 == 0:
        update_actor(feat.detach())
