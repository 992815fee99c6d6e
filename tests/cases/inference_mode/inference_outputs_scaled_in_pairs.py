"""Named predictions made under inference_mode are converted to percent in place."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: results[0][1]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Linear(4, 3)
splits = {"val": torch.randn(2, 4), "test": torch.randn(2, 4)}

# %% check
with torch.inference_mode():
    results = [(name, model(x).softmax(1)) for name, x in splits.items()]
for name, probs in results:
    probs *= 100  # <- writes
