"""Validation loss is summed under inference_mode and averaged one indent too far out."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: val_loss

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Linear(3, 2)
loader = [(torch.randn(4, 3), torch.randint(0, 2, (4,))) for _ in range(3)]

def evaluate(net, batches):
    running = 0
    net.eval()
    with torch.inference_mode():
        for xb, yb in batches:
            running += nn.functional.cross_entropy(net(xb), yb)
    running /= len(batches)  # <- writes
    return running

# %% check
val_loss = evaluate(model, loader)
