"""A streaming model keeps its recurrent state as an attribute from one update to the next."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: model.cell.weight_hh; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(2, 4)
        self.state = torch.zeros(1, 4)

    def forward(self, reading):
        self.state = self.cell(reading, self.state)  # <- saves
        return self.state.sum()

model = Stream()
opt = torch.optim.SGD(model.parameters(), lr=0.1)

# %% check
for reading in torch.randn(4, 1, 2):
    loss = (model(reading) - 1) ** 2
    opt.zero_grad()
    loss.backward()
    opt.step()
