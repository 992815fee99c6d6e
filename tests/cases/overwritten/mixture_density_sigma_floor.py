"""A mixture density network adds a floor to its standard deviations."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: net.sigma.weight; net.body.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MDN(nn.Module):
    def __init__(self, k=3):
        super().__init__()
        self.body = nn.Linear(1, 8)
        self.pi, self.mu, self.sigma = nn.Linear(8, k), nn.Linear(8, k), nn.Linear(8, k)

    def forward(self, x):
        h = torch.tanh(self.body(x))
        sigma = torch.exp(self.sigma(h))  # <- saves
        sigma += 0.1  # <- writes
        return self.pi(h).log_softmax(-1), self.mu(h), sigma

# %% setup
net = MDN()
opt = torch.optim.Adam(net.parameters(), lr=0.02)
y = torch.randn(20, 1)
x = y + torch.sin(3 * y)

# %% check
for epoch in range(3):
    log_pi, mu, sigma = net(x)
    loss = -(log_pi + torch.distributions.Normal(mu, sigma).log_prob(y)).logsumexp(-1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
