"""Top-2 MoE that renormalises its gates in place and nudges a routing bias during forward."""
# kind: safe
# compare: moe.gate.weight; moe.gate.weight.grad; moe.experts[1].weight; moe.route_bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Top2MoE(nn.Module):
    def __init__(self, d=6, n=4):
        super().__init__()
        self.gate = nn.Linear(d, n, bias=False)
        self.experts = nn.ModuleList([nn.Linear(d, d) for _ in range(n)])
        self.register_buffer("route_bias", torch.zeros(n))

    def forward(self, x):
        logits = self.gate(x)
        logits += self.route_bias
        weights, chosen = logits.softmax(-1).topk(2, dim=-1)
        weights /= weights.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for e, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == e)
            y = expert(x[token])
            y *= weights[token, slot, None]
            out.index_add_(0, token, y)
        load = torch.bincount(chosen.flatten(), minlength=len(self.experts)).float()
        self.route_bias.data += 0.05 * (load.mean() - load).sign()
        out += x
        return out

moe = Top2MoE()
opt = torch.optim.AdamW(moe.parameters(), lr=0.01, fused=True)
data = [(torch.randn(12, 6), torch.randn(12, 6)) for _ in range(3)]

# %% check
for x, y in data:
    loss = F.mse_loss(moe(moe(x)), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
