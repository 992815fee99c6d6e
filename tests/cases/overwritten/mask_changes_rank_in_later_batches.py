"""Items are picked by a row mask at first, and by row indices and an element mask later."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
batches = [
    (torch.randn(4, 3), torch.tensor([True, False, False, True])),
    (torch.randn(3, 3), torch.tensor([1])),
    (torch.randn(2, 3), torch.tensor([[True, False, False, True], [False, True, False, False]])),
]

# %% check
for x, ignore in batches:
    p = net(x).softmax(-1)  # <- saves
    p[ignore] = 0.25  # <- writes
    loss = -p[:, 0].log().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
