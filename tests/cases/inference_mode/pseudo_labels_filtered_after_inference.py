"""Unsure pseudo-labels from an inference-mode teacher are set to the ignore index."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: student.weight.grad; labels

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)
unlabelled = 2 * torch.randn(8, 4)

# %% check
with torch.inference_mode():
    confidence, labels = teacher(unlabelled).softmax(1).max(1)
labels[confidence < confidence.median()] = -100  # <- writes
F.cross_entropy(student(unlabelled), labels).backward()
