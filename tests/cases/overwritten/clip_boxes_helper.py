"""Boxes are clipped to the image by a helper that is called only for its side effect."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: raw.grad; loss; result["boxes"]

# %% setup
import torch
torch.manual_seed(0)
raw = torch.randn(6, 4, requires_grad=True)
wanted = torch.rand(6, 4) * 20

def keep_inside(b, width, height):
    b[:, 0::2] = b[:, 0::2].clamp(0, width)  # <- saves, writes
    b[:, 1::2] = b[:, 1::2].clamp(0, height)  # <- saves, writes

# %% check
result = {"boxes": raw * 12 + 10, "size": (24, 16)}
keep_inside(result["boxes"], *result["size"])
loss = (result["boxes"] - wanted).pow(2).mean()
loss.backward()
