"""CLIP's inference snippet is used for fine-tuning."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: image_tower.weight; image_tower.bias; text_tower.weight; text_tower.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

image_tower, text_tower = nn.Linear(6, 4), nn.Linear(5, 4)
opt = torch.optim.AdamW([*image_tower.parameters(), *text_tower.parameters()], lr=0.02)
images, texts = torch.randn(4, 6), torch.randn(4, 5)

# %% check
for step in range(3):
    image_features = image_tower(images)
    text_features = text_tower(texts)
    image_features /= image_features.norm(dim=-1, keepdim=True)  # <- saves writes
    text_features /= text_features.norm(dim=-1, keepdim=True)  # <- saves writes
    logits = 5.0 * image_features @ text_features.t()
    target = torch.arange(4)
    loss = F.cross_entropy(logits, target) + F.cross_entropy(logits.t(), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
