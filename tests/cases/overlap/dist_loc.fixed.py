# kind: overlap-write
# compare: mu.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
mu = torch.randn(4, 2, requires_grad=True)
# %% check
d = torch.distributions.Normal(mu, torch.ones(2))
d.scale = d.scale * 0.5
d.log_prob(torch.zeros(4, 2)).sum().backward()
