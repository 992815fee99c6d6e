# kind: inference-write
# compare: student.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
# %% check
for it in range(2):
    with torch.no_grad():
        x = torch.randn(5, 4).flip(1)
        t = teacher(x)
    t /= 2.0
    loss = F.mse_loss(student(x), t)
    opt.zero_grad()
    loss.backward()
    opt.step()
