"""A TorchScript speech encoder adds a positional convolution of x to x in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: enc.pos.weight.grad; enc.proj.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.pos = nn.Linear(3, 4), nn.Conv1d(4, 4, 3, padding=1)
    def forward(self, wav):
        x = self.proj(wav)
        shift = self.pos(x.transpose(1, 2)).transpose(1, 2)  # <- saves
        x += shift  # <- writes
        return x.tanh()

enc = Encoder()
wav = torch.randn(2, 6, 3)
scripted = torch.jit.trace(enc, wav)

# %% check
loss = scripted(wav).pow(2).mean()  # <- saves writes
loss.backward()
