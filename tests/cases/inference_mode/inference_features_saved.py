# kind: inference-saved
# rewrite: fix
# verify: no reference
# set: aimed at the rules
# compare: head.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
backbone, head, x = nn.Linear(4, 4), nn.Linear(4, 2), torch.randn(5, 4)
# %% check
with torch.inference_mode():
    f = backbone(x)
head(f).sum().backward()  # <- writes
