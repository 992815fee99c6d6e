"""A domain offset is added to a learned prompt in forward; it must neither pile up nor stop learning."""
# kind: leaf-write
# compare: model.prompt; model.domain.weight; model.out.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.prompt = nn.Parameter(torch.randn(4))
        self.domain, self.out = nn.Embedding(2, 4), nn.Linear(4, 1)

    def forward(self, x, d):
        prompt = self.prompt
        prompt = prompt + self.domain.weight[d]
        return self.out(torch.tanh(x + prompt))

model = Prompted()
opt = torch.optim.SGD(model.parameters(), lr=0.3)
x, y = torch.randn(6, 4), torch.randn(6, 1)

# %% check
for step in range(4):
    opt.zero_grad()
    F.mse_loss(model(x, step % 2), y).backward()
    opt.step()
