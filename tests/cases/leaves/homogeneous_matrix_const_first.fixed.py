# kind: leaf-write
# compare: theta
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
theta = torch.tensor(0.3, requires_grad=True); p = torch.tensor([1.,2.,1.]); opt = torch.optim.SGD([theta], .1)
# %% check
for i in range(3):
    T = torch.zeros(3,3)
    T[2,2] = 1.0
    c, s = torch.cos(theta), torch.sin(theta)
    T[0,0] = c
    T[0,1] = -s
    T[1,0] = s
    T[1,1] = c
    loss = (T @ p)[0]**2 + 0.1*theta**2
    opt.zero_grad()
    loss.backward()
    opt.step()
