"""A pendulum's length and damping are fitted through a semi-implicit Euler integrator."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: length; damping

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

length = torch.tensor(1.5, requires_grad=True)
damping = torch.tensor(0.3, requires_grad=True)
opt = torch.optim.SGD([length, damping], lr=0.5)
def simulate(steps, dt=0.1):
    theta, omega = torch.tensor([0.8, -0.4]), torch.zeros(2)
    for _ in range(steps):
        acc = -9.81 / length * torch.sin(theta) - damping * omega  # <- saves
        omega += dt * acc  # <- writes
        theta += dt * omega  # <- writes
    return theta

# %% check
for it in range(3):
    opt.zero_grad()
    loss = (simulate(5) - torch.tensor([-0.1, 0.05])).pow(2).sum()
    loss.backward()
    opt.step()
