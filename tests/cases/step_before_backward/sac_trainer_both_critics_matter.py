"""A SAC trainer class computes all losses first, then updates temperature, two critics and the actor."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: t.actor.weight; t.q1[0].weight; t.q2[2].weight; t.log_alpha

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(1)

def critic():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))

class Trainer:
    def __init__(self):
        self.actor, self.q1, self.q2 = nn.Linear(3, 4), critic(), critic()
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.alpha_opt = torch.optim.SGD([self.log_alpha], lr=0.1)
        self.actor_opt = torch.optim.SGD(self.actor.parameters(), lr=0.1)
        self.q1_opt = torch.optim.SGD(self.q1.parameters(), lr=0.1)
        self.q2_opt = torch.optim.SGD(self.q2.parameters(), lr=0.1)

    def sample(self, s):
        mean, log_std = self.actor(s).chunk(2, -1)
        dist = torch.distributions.Normal(mean, log_std.exp())
        u = dist.rsample()
        return u.tanh(), dist.log_prob(u).sum(-1, keepdim=True)

    def train_on(self, s, a, r, s2):
        new_a, logp = self.sample(s)
        alpha_loss = -(self.log_alpha * (logp - 2).detach()).mean()
        self.alpha_opt.zero_grad()
        alpha_loss.backward()
        self.alpha_opt.step()
        alpha = self.log_alpha.exp()

        q_new = torch.min(  # <- saves
            self.q1(torch.cat([s, new_a], 1)),
            self.q2(torch.cat([s, new_a], 1)),
        )
        actor_loss = (alpha * logp - q_new).mean()

        a2, logp2 = self.sample(s2)
        target = r + 0.9 * (self.q1(torch.cat([s2, a2], 1)) - alpha * logp2)
        q1_loss = F.mse_loss(self.q1(torch.cat([s, a], 1)), target.detach())
        q2_loss = F.mse_loss(self.q2(torch.cat([s, a], 1)), target.detach())

        self.q1_opt.zero_grad()
        q1_loss.backward()
        self.q1_opt.step()  # <- writes

        self.q2_opt.zero_grad()
        q2_loss.backward()
        self.q2_opt.step()  # <- writes

        self.actor_opt.zero_grad()
        actor_loss.backward()
        self.actor_opt.step()

t = Trainer()
replay = [(torch.randn(6, 3), torch.rand(6, 2), torch.randn(6, 1), torch.randn(6, 3)) for _ in range(3)]

# %% check
for batch in replay:
    t.train_on(*batch)
