"""A hand-stacked GRU keeps the hidden states of all its layers in one tensor."""
# kind: saved-modified
# compare: net.cells[0].weight_ih; net.cells[0].weight_hh; net.cells[0].bias_ih; net.cells[0].bias_hh; net.cells[1].weight_ih; net.cells[1].weight_hh; net.cells[1].bias_ih; net.cells[1].bias_hh; net.fc.weight; net.fc.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.GRUCell(2, 3), nn.GRUCell(3, 3)])
        self.fc = nn.Linear(3, 1)
    def forward(self, seq):
        hidden = torch.zeros(2, seq.size(1), 3)
        for inp in seq:
            for l, cell in enumerate(self.cells):
                out = cell(inp, hidden[l].clone())
                hidden[l] = out
                inp = out
        return self.fc(inp)
net = Stacked()
opt = torch.optim.SGD(net.parameters(), lr=0.2)
seq, y = torch.randn(3, 4, 2), torch.randn(4, 1)

# %% check
for epoch in range(3):
    opt.zero_grad()
    loss = F.mse_loss(net(seq), y)
    loss.backward()
    opt.step()
