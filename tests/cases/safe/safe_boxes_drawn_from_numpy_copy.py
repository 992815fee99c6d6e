"""Boxes saved by the area loss are scaled and clipped in NumPy, but boolean indexing had already copied them."""
# kind: safe
# compare: deltas.grad; loss; boxes

# %% setup
import numpy as np
import torch
torch.manual_seed(0)
deltas = (0.05 * torch.randn(4, 4)).requires_grad_()
anchors = torch.rand(4, 4) * 0.5 + 0.25
scores = np.array([0.9, 0.6, 0.8, 0.7])

def for_drawing(boxes, scores, width=64):
    shown = boxes.detach().numpy()[scores > 0.5]
    shown[:, :2] -= shown[:, 2:] / 2
    shown *= width
    np.clip(shown, 0, width - 1, out=shown)
    return shown.astype(int)

# %% check
boxes = anchors + deltas
area = boxes[:, 2] * boxes[:, 3]
overlay = for_drawing(boxes, scores)
loss = (area - 0.2).abs().sum() + boxes[:, :2].square().sum()
loss.backward()
