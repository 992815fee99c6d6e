"""A sparse autoencoder stores its code on the module and then thresholds it through a local."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: sae.enc.weight; sae.dec.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class SAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.dec = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        code = self.last_code = torch.relu(self.enc(x))  # <- saves
        code.masked_fill_(code < 0.4, 0.0)  # <- writes
        return self.dec(code)

sae = SAE()
opt = torch.optim.SGD(sae.parameters(), lr=0.2)
acts = torch.randn(3, 10, 4)

# %% check
for x in acts:
    loss = F.mse_loss(sae(x), x) + sae.last_code.mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
