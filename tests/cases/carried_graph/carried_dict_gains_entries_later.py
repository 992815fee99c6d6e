"""The carried dict holds a counter and an optional entry beside the recurrent tensor."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: cell.weight_ih; cell.weight_hh; cell.bias_ih; cell.bias_hh

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

cell = nn.RNNCell(2, 3)
opt = torch.optim.SGD(cell.parameters(), lr=0.2)
xs = torch.randn(6, 2, 2)
def advance(x, carry):
    h = cell(x, carry["h"])  # <- saves
    if carry["slow"] is not None:
        h = h + 0.5 * carry["slow"]
    slow = torch.tanh(h) if carry["t"] >= 2 else None
    return h, {"h": h, "slow": slow, "t": carry["t"] + 1}

# %% check
carry = {"h": torch.zeros(2, 3), "slow": None, "t": 0}
for x in xs:
    out, carry = advance(x, carry)
    opt.zero_grad()
    F.mse_loss(out[:, :2], x).backward()
    opt.step()
