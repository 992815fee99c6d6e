"""A moving average of the loss, meant as a constant scale, drags old graphs along."""
# kind: graph-reused
# compare: net.weight; net.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
data = [(torch.randn(5, 3), torch.randn(5, 1)) for _ in range(4)]
class Scale:
    value = 1.0
    def update(self, loss):
        self.value = 0.5 * self.value + 0.5 * loss.detach()
scale = Scale()

# %% check
for x, y in data:
    raw = F.mse_loss(net(x), y)
    opt.zero_grad()
    (raw / scale.value).backward()
    opt.step()
    scale.update(raw)
