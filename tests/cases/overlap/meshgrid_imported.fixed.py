# kind: overlap-write
# compare: w.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
from torch import meshgrid as mg
w = torch.randn(3, 4, requires_grad=True)
# %% check
gy, gx = mg(torch.arange(3.), torch.arange(4.), indexing="ij")
gx = gx + w
(gx * gy).sum().backward()
