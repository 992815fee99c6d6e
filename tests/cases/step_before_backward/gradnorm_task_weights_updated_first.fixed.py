"""GradNorm that updates and renormalises the task weights before the network's own backward."""
# kind: saved-modified
# compare: trunk[0].weight; heads[1].weight.grad; balancer.w

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class GradNorm:
    def __init__(self, n_tasks, shared, alpha=1.0):
        self.w = nn.Parameter(torch.ones(n_tasks))
        self.opt = torch.optim.SGD([self.w], lr=0.05)
        self.shared, self.alpha, self.first = shared, alpha, None

    def combine(self, losses):
        return torch.dot(self.w.detach().clone(), losses)

    def update(self, losses):
        if self.first is None:
            self.first = losses.detach()
        norms = torch.stack([
            torch.autograd.grad(l, self.shared, retain_graph=True)[0].norm() for l in losses
        ])
        g = self.w * norms
        rate = losses.detach() / self.first
        goal = g.mean().detach() * (rate / rate.mean()) ** self.alpha
        self.opt.zero_grad()
        F.l1_loss(g, goal, reduction="sum").backward()
        self.opt.step()
        with torch.no_grad():
            self.w *= len(self.w) / self.w.sum()

trunk = nn.Sequential(nn.Linear(5, 12), nn.Tanh())
heads = nn.ModuleList([nn.Linear(12, 3), nn.Linear(12, 1)])
opt = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.05)
balancer = GradNorm(2, trunk[0].weight)
x, cls, depth = torch.randn(16, 5), torch.randint(3, (16,)), torch.randn(16, 1) * 3

# %% check
for step in range(3):
    feat = trunk(x)
    losses = torch.stack([F.cross_entropy(heads[0](feat), cls),
                          F.mse_loss(heads[1](feat), depth)])
    total = balancer.combine(losses)
    balancer.update(losses)
    opt.zero_grad()
    total.backward()
    opt.step()
