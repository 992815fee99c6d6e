"""A logistic epidemic is integrated step by step inside one preallocated trajectory."""
# kind: saved-modified
# compare: rate.grad; loss; infected

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)

rate = torch.tensor(0.6, requires_grad=True)
observed = torch.linspace(0.1, 0.7, 6)

# %% check
infected = torch.zeros(6)
infected[0] = 0.1
for day in range(5):
    today = infected[day].clone()
    growth = rate * today * (1 - today)
    infected[day + 1] = infected[day] + growth
loss = F.mse_loss(infected, observed)
loss.backward()
