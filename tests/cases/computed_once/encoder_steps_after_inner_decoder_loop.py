"""The decoder takes three steps on one code, and the encoder one step on what they accumulated."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: enc[0].weight; enc[1].weight; enc[1].bias; dec.weight; dec.bias; enc[1].running_mean

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

enc = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh())
dec = nn.Linear(2, 3)
opt_enc, opt_dec = torch.optim.SGD(enc.parameters(), lr=0.1), torch.optim.SGD(dec.parameters(), lr=0.2)
data = torch.randn(2, 6, 3)

# %% check
for x in data:
    opt_enc.zero_grad()
    code = enc(x)  # <- saves
    for k in range(3):
        opt_dec.zero_grad()
        F.mse_loss(dec(code), x).backward()
        opt_dec.step()
    opt_enc.step()
