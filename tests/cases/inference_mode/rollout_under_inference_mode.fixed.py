# kind: inference-write
# compare: pi.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
pi, v = nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.SGD(pi.parameters(), lr=0.1)
def rollout():
    with torch.no_grad():
        obs = torch.randn(6, 4)
        adv = torch.rand(6, 1) - v(obs)
    return obs, adv
# %% check
for it in range(2):
    obs, adv = rollout()
    adv -= adv.mean()
    adv /= adv.std()
    opt.zero_grad()
    (pi(obs) * adv).mean().backward()
    opt.step()
