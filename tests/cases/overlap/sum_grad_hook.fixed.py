# kind: overlap-write
# compare: w.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
w = torch.randn(4, requires_grad=True)
# %% check
h = w * 2
h.register_hook(lambda g: g.clamp(-0.5, 0.5))
h.sum().backward()
