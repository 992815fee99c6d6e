# kind: out-argument
# compare: w.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
w = torch.randn(3,3, requires_grad=True); x = torch.randn(4,3)
# %% check
rows = [x[i] @ w for i in range(4)]
res = {"y": torch.Tensor()}
res["y"] = torch.stack(rows)
res["y"].pow(2).sum().backward()
