"""Under autocast the in-place sum stays bfloat16, and an out-of-place one would be float32."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias; h.element_size()

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.5)
x, y = torch.randn(6, 4), torch.randn(6, 4)

# %% check
for step in range(3):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        h = torch.tanh(net(x))  # <- saves
        h += x  # <- writes
    loss = F.mse_loss(h.float(), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
