"""Siamese encoder whose last layer clamps its own weights on every call."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: encoder[0].weight; encoder[2].weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class BoundedLinear(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)  # <- writes
        return F.linear(x, self.weight, self.bias)  # <- saves

encoder = nn.Sequential(nn.Linear(12, 10), nn.ELU(), BoundedLinear(10, 4))
opt = torch.optim.SGD(encoder.parameters(), lr=0.3)
pairs = [(torch.randn(6, 12), torch.randn(6, 12), torch.randint(0, 2, (6,)) * 2 - 1)
         for _ in range(3)]

# %% check
for left, right, same in pairs:
    za = encoder(left)
    zb = encoder(right)
    loss = F.cosine_embedding_loss(za, zb, same)
    opt.zero_grad()
    loss.backward()
    opt.step()
