# kind: overlap-write
# rewrite: choice
# set: aimed at the rules
# compare: lin.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
lin, xs = nn.Linear(4, 4), torch.randn(3, 2, 4)
prior = torch.zeros(4).expand(2, 4)
# %% check
for x in xs:
    logits = prior
    logits += lin(x)  # <- writes
    logits.logsumexp(1).sum().backward()
