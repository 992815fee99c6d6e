"""Quantisation-aware MLP that uses one moving-average activation quantiser after both layers."""
# kind: saved-modified
# compare: model.fc1.weight; model.fc2.weight.grad; model.quant.scale

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)

def round_ste(x):
    return x + (x.round() - x).detach()

class ActQuant(nn.Module):
    def __init__(self, bits=4, momentum=0.3):
        super().__init__()
        self.qmax, self.momentum = 2 ** bits - 1, momentum
        self.register_buffer("scale", torch.tensor(0.1))

    @torch.no_grad()
    def observe(self, x):
        self.scale = self.scale.lerp(x.max() / self.qmax, self.momentum)

    def forward(self, x):
        if self.training:
            self.observe(x)
        q = round_ste(x / self.scale).clamp(0, self.qmax)
        return q * self.scale

class QuantMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(6, 12), nn.Linear(12, 12), nn.Linear(12, 3)
        self.quant = ActQuant()

    def forward(self, x):
        x = self.quant(F.relu(self.fc1(x)))
        x = self.quant(F.relu(self.fc2(x)))
        return self.fc3(x)

model = QuantMLP()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
loader = DataLoader(TensorDataset(torch.randn(24, 6), torch.randint(3, (24,))), batch_size=8)

# %% check
model.train()
for inputs, targets in loader:
    optimizer.zero_grad()
    loss = criterion(model(inputs), targets)
    loss.backward()
    optimizer.step()
