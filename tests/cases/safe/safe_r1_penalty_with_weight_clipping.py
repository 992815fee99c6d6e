"""A critic with in-place activations, a create_graph penalty and weights clipped through .data after each step."""
# kind: safe
# compare: critic[0].weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(2, 5), nn.LeakyReLU(0.2, inplace=True), nn.Linear(5, 1))
opt = torch.optim.RMSprop(critic.parameters(), lr=0.01)

# %% check
for real in torch.randn(3, 6, 2):
    real = real.clone().requires_grad_()
    score = critic(real)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    loss = F.softplus(-score).mean()
    loss += slope.pow(2).sum(1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    for p in critic.parameters():
        p.data.clamp_(-0.4, 0.4)
