"""Multi-head layer whose per-head weights are an expanded view of one matrix."""
# kind: overlap-write
# rewrite: fix
# verify: no reference
# compare: layer.per_head; layer.mix.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class HeadMixer(nn.Module):
    def __init__(self, heads=3, dim=4):
        super().__init__()
        start = torch.randn(dim, dim) / dim ** 0.5
        # every head starts from the same matrix and then learns on its own
        self.per_head = nn.Parameter(start.expand(heads, dim, dim))
        self.mix = nn.Linear(heads * dim, 1)

    def forward(self, x):
        h = torch.einsum("bd,hde->bhe", x, self.per_head).tanh()
        return self.mix(h.flatten(1))

layer = HeadMixer()
opt = torch.optim.SGD(layer.parameters(), lr=0.2)
x, y = torch.randn(10, 4), torch.randn(10, 1)

# %% check
for it in range(3):
    opt.zero_grad()
    loss = F.mse_loss(layer(x), y)
    loss.backward()
    opt.step()  # <- writes
