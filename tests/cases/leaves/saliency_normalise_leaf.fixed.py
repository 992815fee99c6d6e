# kind: leaf-write
# compare: img.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6,8), nn.Tanh(), nn.Linear(8,3))
img = torch.rand(1,6)
# %% check
img.requires_grad_()
score = model((img - 0.45) / 0.22)[0,1]
score.backward()
saliency = img.grad.abs()
