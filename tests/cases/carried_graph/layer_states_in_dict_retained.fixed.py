"""Two stacked cells carry their states in a dict, with retain_graph=True to silence the first error."""
# kind: saved-modified
# compare: cells["low"].weight_hh; cells["high"].weight_hh; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

cells = nn.ModuleDict({"low": nn.GRUCell(3, 3), "high": nn.GRUCell(3, 3)})
opt = torch.optim.SGD(cells.parameters(), lr=0.3)
states = {name: torch.zeros(2, 3) for name in cells}

# %% check
for signal in torch.randn(3, 2, 3):
    for name, cell in cells.items():
        signal = states[name] = cell(signal, states[name].detach())
    loss = (signal - 1).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
