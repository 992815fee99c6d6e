"""Stateful GRU forecaster trained chunk by chunk with retain_graph=True."""
# kind: saved-modified
# rewrite: fix
# verify: no reference
# compare: model.gru.weight_hh_l0; model.head.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(1, 8, batch_first=True)
        self.head = nn.Linear(8, 1)

    def forward(self, x, h):
        seq, h = self.gru(x, h)  # <- saves
        return self.head(seq), h

model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=0.02)
wave = torch.sin(torch.arange(25.0) * 0.4).view(1, -1, 1)

# %% check
h = None
for start in range(0, 24, 6):
    x = wave[:, start:start + 6]
    y = wave[:, start + 1:start + 7]
    pred, h = model(x, h)
    loss = F.mse_loss(pred, y)
    opt.zero_grad()
    loss.backward(retain_graph=True)    # the earlier error message asked for this
    opt.step()  # <- writes
