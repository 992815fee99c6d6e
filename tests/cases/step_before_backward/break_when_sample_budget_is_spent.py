"""The teacher's last step must happen even when the loop breaks before the student's."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: teacher[0].weight; teacher[0].bias; teacher[2].weight; teacher[2].bias; student.weight; student.bias; step

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

student = nn.Linear(2, 3)
teacher = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
opt_t, opt_s = torch.optim.SGD(teacher.parameters(), lr=0.2), torch.optim.SGD(student.parameters(), lr=0.2)
x, z, y = torch.randn(6, 3), torch.randn(6, 2), torch.randn(6, 1)
budget = 14

# %% check
seen = 0
for step in range(10):
    s_loss = (teacher(student(z)) - 1).pow(2).mean()  # <- saves
    opt_t.zero_grad()
    F.mse_loss(teacher(x), y).backward()
    opt_t.step()  # <- writes
    seen += len(x)
    if seen > budget:
        break
    opt_s.zero_grad()
    s_loss.backward()
    opt_s.step()
