"""Queries from a fused projection are scaled in place."""
# kind: view-write
# rewrite: fix
# verify: no reference
# set: second blind set
# compare: attn.qkv.weight.grad; attn.proj.weight.grad; attn.proj.bias.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Attention(nn.Module):
    def __init__(self, dim=4, heads=2):
        super().__init__()
        self.heads, self.scale = heads, (dim // heads) ** -0.5
        self.qkv, self.proj = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
    def forward(self, x):
        B, N, C = x.shape
        q, k, v = self.qkv(x).reshape(B, N, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        q *= self.scale  # <- writes
        weights = (q @ k.transpose(-2, -1)).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).reshape(B, N, C))
attn = Attention()
x = torch.randn(2, 3, 4)

# %% check
loss = (attn(x) - x).pow(2).sum()
loss.backward()
