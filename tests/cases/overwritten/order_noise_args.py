# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: sigma.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
sigma, noise = torch.ones(4, requires_grad=True), torch.zeros(4)
def resample():
    noise.normal_()  # <- writes
    return sigma.exp()
# %% check
loss = 0
for k in range(3):
    loss = loss + (noise * resample()).pow(2).sum()  # <- saves
loss.backward()
