"""A stateful recurrent layer remembers its last hidden state for the next chunk."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: layer.recur.weight.grad; layer.read.weight.grad; loss; layer.carry

# %% setup
import torch
from torch import nn
torch.manual_seed(0)

class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.recur = nn.Linear(3, 4), nn.Linear(4, 4)
        self.register_buffer("carry", torch.randn(2, 4))

    def forward(self, chunk):
        h = self.carry
        for frame in chunk:
            h = torch.tanh(self.read(frame) + self.recur(h))  # <- saves
        self.carry.copy_(h.detach())  # <- writes
        return h

layer, chunk = Stateful(), torch.randn(5, 2, 3)

# %% check
loss = layer(chunk).pow(2).mean()
loss.backward()
