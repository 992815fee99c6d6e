"""The helper that builds the stale loss also advances a schedule, so it may not run twice."""
# kind: saved-modified
# compare: enc[0].weight; critic[0].weight; schedule["t"]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

enc, critic = mlp(4, 3), mlp(3, 1)
opt_e, opt_c = torch.optim.SGD(enc.parameters(), lr=0.3), torch.optim.SGD(critic.parameters(), lr=0.3)
schedule = {"t": 0}
data = torch.randn(4, 8, 4)

def encoder_loss(z, x):
    schedule["t"] += 1
    fooled = F.softplus(-critic(z)).mean()
    return F.mse_loss(z, x[:, :3]) + 0.5 * schedule["t"] * fooled

# %% check
for x in data:
    z = enc(x)
    c_loss = F.softplus(critic(z.detach())).mean() + F.softplus(-critic(x[:, 1:])).mean()
    opt_c.zero_grad()
    c_loss.backward()
    opt_c.step()
    opt_e.zero_grad()
    encoder_loss(z, x).backward()
    opt_e.step()
