"""Inference attention with preallocated key and value caches is fine-tuned, batch after batch."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: model[0].wk.weight; model[1].wv.weight; model[0].wq.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Attention(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(d, d, bias=False) for _ in range(3))
        self.keys = torch.zeros(4, 16, d)
        self.values = torch.zeros(4, 16, d)

    def forward(self, x, start=0):
        b, n, _ = x.shape
        q, k, v = self.wq(x), self.wk(x), self.wv(x)  # <- saves
        self.keys = self.keys.to(q)
        self.values = self.values.to(q)
        self.keys[:b, start:start + n] = k  # <- saves
        self.values[:b, start:start + n] = v  # <- saves
        ks, vs = self.keys[:b, :start + n], self.values[:b, :start + n]
        return x + (q @ ks.transpose(1, 2)).softmax(-1) @ vs

model = nn.Sequential(Attention(6), Attention(6))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.randn(3, 2, 5, 6)

# %% check
for x in data:
    opt.zero_grad()
    loss = F.mse_loss(model(x), x.roll(1, 1))
    loss.backward()
    opt.step()
