"""An attention layer with a static key and value cache is trained token by token."""
# kind: saved-modified
# compare: attn.qkv.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class CachedAttention(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.register_buffer("keys", torch.zeros(length, width))
        self.register_buffer("values", torch.zeros(length, width))

    def forward(self, token, pos):
        q, k, v = self.qkv(token).chunk(3)
        self.keys[pos] = k
        self.values[pos] = v
        weights = (self.keys[:pos + 1].clone() @ q).softmax(0)
        return weights @ self.values[:pos + 1].clone()

attn = CachedAttention(4, 3)
tokens = torch.randn(3, 4)

# %% check
loss = sum(attn(token, pos).pow(2).sum() for pos, token in enumerate(tokens))
loss.backward()
