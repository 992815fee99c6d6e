"""Switch-style MoE layer that marks tokens over an expert's capacity with index -1."""
# kind: saved-modified
# compare: moe.router.weight; moe.router.weight.grad; moe.experts[0][0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def drop_overflow(choice, n_experts, capacity):
    position = F.one_hot(choice, n_experts).cumsum(0).gather(1, choice[:, None]).squeeze(1)
    return choice.masked_fill(position > capacity, -1)

class SwitchFFN(nn.Module):
    def __init__(self, d, n_experts):
        super().__init__()
        self.router = nn.Linear(d, n_experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(d, 12), nn.GELU(), nn.Linear(12, d)) for _ in range(n_experts))

    def route(self, tokens):
        n = len(self.experts)
        probs = self.router(tokens).softmax(-1)
        gate, choice = probs.max(dim=-1)
        load = torch.bincount(choice, minlength=n) / len(tokens)
        self.aux_loss = n * (load * probs.mean(0)).sum()
        return gate, drop_overflow(choice, n, capacity=len(tokens) // n)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gate, choice = self.route(tokens)
        out = torch.zeros_like(tokens)
        for e, expert in enumerate(self.experts):
            mine = choice == e
            out[mine] = gate[mine, None] * expert(tokens[mine])
        return x + out.view_as(x)

moe = SwitchFFN(6, 3)
opt = torch.optim.SGD(moe.parameters(), lr=0.2)
data = [(torch.randn(2, 9, 6), torch.randn(2, 9, 6)) for _ in range(2)]

# %% check
for x, y in data:
    opt.zero_grad()
    loss = F.mse_loss(moe(x), y) + 0.01 * moe.aux_loss
    loss.backward()
    opt.step()
