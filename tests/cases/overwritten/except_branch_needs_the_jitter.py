"""A kernel gets jitter through its diagonal view; a later fallback branch adds more."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(2, 2, bias=False)
opt = torch.optim.SGD(net.parameters(), lr=0.02)
x, y = torch.randn(4, 2), torch.randn(4, 1)

# %% check
for jitter in (0.5, -1.0, 0.3):
    z = net(x)
    K = torch.exp(-(z[:, None] - z[None]).pow(2).sum(-1))  # <- saves
    diagonal = K.diagonal()
    diagonal += jitter  # <- writes
    try:
        L = torch.linalg.cholesky(K)
    except torch.linalg.LinAlgError:
        diagonal += 2.0  # <- writes
        L = torch.linalg.cholesky(K)
    loss = (y * torch.cholesky_solve(y, L)).sum() + L.diagonal().log().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
