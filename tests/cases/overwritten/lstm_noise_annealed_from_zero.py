"""Activation noise added by a helper; its strength is zero in the first epoch."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.lstm.weight_hh_l0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def add_noise(h, std):
    h += std * torch.randn_like(h)  # <- writes

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 6), nn.Linear(6, 1)

    def forward(self, x, std):
        h, _ = self.lstm(x)  # <- saves
        add_noise(h, std)
        return self.head(h)

model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
xs = torch.randn(20, 5, 4, 3)

# %% check
for epoch in range(3):
    for x in xs:
        loss = F.mse_loss(model(x, std=0.2 * epoch), x[..., :1])
        opt.zero_grad()
        loss.backward()
        opt.step()
