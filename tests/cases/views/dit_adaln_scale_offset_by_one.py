"""Flow-matching block whose adaLN modulation adds one to a chunk of the conditioning output."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: block.ada[1].weight; block.mlp[0].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def modulate(x, shift, scale):
    scale += 1  # <- writes
    return x * scale.unsqueeze(1) + shift.unsqueeze(1)

class DiTBlock(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm = nn.LayerNorm(d, elementwise_affine=False)
        self.mlp = nn.Sequential(nn.Linear(d, 2 * d), nn.GELU(), nn.Linear(2 * d, d))
        self.time = nn.Linear(1, d)
        self.ada = nn.Sequential(nn.SiLU(), nn.Linear(d, 3 * d))

    def forward(self, x, t):
        shift, scale, gate = self.ada(self.time(t)).chunk(3, dim=-1)
        h = self.mlp(modulate(self.norm(x), shift, scale))
        return x + gate.unsqueeze(1) * h

block = DiTBlock(6)
opt = torch.optim.AdamW(block.parameters(), lr=5e-3, foreach=True)
latents = torch.randn(3, 4, 5, 6)

# %% check
for x1 in latents:
    x0, t = torch.randn_like(x1), torch.rand(len(x1), 1)
    xt = torch.lerp(x0, x1, t[:, :, None])
    loss = F.mse_loss(block(xt, t), x1 - x0)
    opt.zero_grad()
    loss.backward()
    opt.step()
