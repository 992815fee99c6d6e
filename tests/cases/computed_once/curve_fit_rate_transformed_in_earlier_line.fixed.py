"""A positive decay rate is derived from its raw parameter once, above the loop."""
# kind: graph-reused
# compare: raw_rate; amp

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

t = torch.linspace(0, 3, 15)
counts = 2 * torch.exp(-1.5 * t)
raw_rate = torch.tensor(0.0, requires_grad=True)
amp = torch.tensor(1.0, requires_grad=True)
opt = torch.optim.SGD([raw_rate, amp], lr=0.5)

# %% check
for i in range(5):
    rate = F.softplus(raw_rate)
    opt.zero_grad()
    loss = ((amp * torch.exp(-rate * t) - counts) ** 2).mean()
    loss.backward()
    opt.step()
