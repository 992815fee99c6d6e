"""Convolutional position encoding added back onto the sequence it was computed from."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: embed.weight.grad; pos_conv.weight.grad; loss; h

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
embed = nn.Linear(3, 4)
pos_conv = nn.Conv1d(4, 4, 3, padding=1)
audio = torch.randn(2, 6, 3)
is_pad = torch.arange(6) >= torch.tensor([[6], [4]])

# %% check
h = embed(audio)
h[is_pad] = 0  # silence the padded frames
channels_first = h.transpose(1, 2)
pos = pos_conv(channels_first)  # <- saves
h += nn.functional.gelu(pos).transpose(1, 2)  # <- writes
loss = h.pow(2).mean()
loss.backward()
