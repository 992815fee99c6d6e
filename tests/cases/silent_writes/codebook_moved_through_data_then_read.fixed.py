"""A codebook is moved through .data between two terms that both read it."""
# kind: silent-write
# compare: enc.weight; enc.bias; codebook

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

enc = nn.Linear(3, 2)
codebook = torch.randn(4, 2)
opt = torch.optim.SGD(enc.parameters(), lr=0.2)
data = torch.randn(3, 5, 3)

# %% check
for x in data:
    z = enc(x)
    logits = z @ codebook.t().clone()
    nearest = logits.argmax(1)
    codebook.data.index_add_(0, nearest, 0.3 * z.detach())
    loss = F.cross_entropy(logits, nearest) + F.mse_loss(z, codebook[nearest])
    opt.zero_grad()
    loss.backward()
    opt.step()
