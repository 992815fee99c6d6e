"""Under autocast a float32 table is added to a bfloat16 activation, which stays bfloat16."""
# kind: saved-modified
# compare: fc.weight.grad; table.grad; h.float(); h.element_size()

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

fc = nn.Linear(4, 6)
table = nn.Parameter(torch.randn(5, 6) * 3)
x = torch.randn(5, 4)

# %% check
with torch.autocast("cpu", dtype=torch.bfloat16):
    h = torch.tanh(fc(x))
    h = h.clone()
    h += table
loss = h.float().sin().sum()
loss.backward()
