"""A mean teacher that is updated with lerp(out=)."""
# kind: out-argument
# rewrite: fix
# verify: no reference
# compare: student.weight; teacher.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

import copy
student = nn.Linear(4, 2)
teacher = copy.deepcopy(student).requires_grad_(False)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
x, y = torch.randn(8, 4), torch.randn(8, 2)

# %% check
for step in range(4):
    loss = F.mse_loss(student(x), y) + F.mse_loss(student(x), teacher(x))
    opt.zero_grad()
    loss.backward()
    opt.step()
    for t, s in zip(teacher.parameters(), student.parameters()):
        torch.lerp(t, s, 0.5, out=t)  # <- writes
