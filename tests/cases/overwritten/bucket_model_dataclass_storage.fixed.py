"""A rainfall-runoff model keeps its water level in a dataclass."""
# kind: saved-modified
# compare: k.grad; evap.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from dataclasses import dataclass

@dataclass
class Catchment:
    level: torch.Tensor

def day(c, rain):
    flow = k * c.level
    c.level = c.level + (rain - flow - evap)
    return flow

k = torch.tensor([0.3, 0.1], requires_grad=True)
evap = torch.tensor(0.05, requires_grad=True)
rainfall, gauge = torch.rand(6, 2), torch.rand(6, 2)

# %% check
basin = Catchment(level=torch.ones(2))
flows = torch.stack([day(basin, r) for r in rainfall])
loss = F.mse_loss(flows, gauge)
loss.backward()
