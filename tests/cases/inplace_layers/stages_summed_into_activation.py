"""Stages are summed into a tensor that an in-place ReLU and the first stage have saved."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.stem.weight.grad; model.chain.stages[0].weight.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, total):
        total = self.act(total)  # <- saves
        branch = total
        for stage in self.stages:
            branch = stage(branch)  # <- saves
            total += branch  # <- writes
        return total

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.chain, self.last = nn.Linear(4, 4), Chain(), nn.Linear(4, 1)

    def forward(self, x):
        features = [self.stem(x)]
        return self.last(self.chain(features[0]))

model = Model()

# %% check
model(torch.randn(2, 4)).sum().backward()
