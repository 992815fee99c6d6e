"""Gradual magnitude pruning that tightens the masks while micro-batch losses are still being summed."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model[0].weight_orig; model[2].weight_orig.grad; model[0].weight_mask

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.utils import prune
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))

class GradualPruner:
    def __init__(self, model, final_sparsity, total_steps, every):
        self.layers = [m for m in model.modules() if isinstance(m, nn.Linear)]
        self.final, self.total, self.every = final_sparsity, total_steps, every
        for layer in self.layers:
            prune.identity(layer, "weight")

    def step(self, i):
        if i % self.every:
            return
        sparsity = self.final * (1 - (1 - i / self.total) ** 3)
        for layer in self.layers:
            score = (layer.weight_orig.detach() * layer.weight_mask).abs()
            layer.weight_mask[score <= score.quantile(sparsity)] = 0  # <- writes

pruner = GradualPruner(model, 0.6, total_steps=8, every=3)
opt = torch.optim.SGD(model.parameters(), lr=0.2, foreach=True)
batches = [(torch.randn(4, 8), torch.randint(4, (4,))) for _ in range(8)]
ACCUM = 4

# %% check
running = 0
for i, (x, y) in enumerate(batches, 1):
    pruner.step(i)
    logits = model(x)  # <- saves
    running += F.cross_entropy(logits, y) / ACCUM
    if i % ACCUM == 0:
        opt.zero_grad()
        running.backward()
        opt.step()
        running = 0
