"""Per-image boxes get an area prior in unit coordinates, then are scaled to pixels for the regression loss."""
# kind: saved-modified
# compare: head.weight.grad; head.bias.grad; loss; preds[0]['boxes']; preds[1]['boxes']

# %% setup
import torch
torch.manual_seed(0)
head = torch.nn.Linear(5, 4)
features = [torch.randn(3, 5), torch.randn(2, 5)]
sizes = [(24, 32), (16, 20)]
truth = [torch.rand(3, 4) * 20, torch.rand(2, 4) * 15]

def to_pixels(preds, sizes):
    for p, (h, w) in zip(preds, sizes):
        p["boxes"][:, 0::2] *= w
        p["boxes"][:, 1::2] *= h

# %% check
preds = [{"boxes": 0.5 + 0.1 * head(f)} for f in features]  # cx, cy, w, h
areas = torch.cat([p["boxes"][:, 2].clone() * p["boxes"][:, 3].clone() for p in preds])
to_pixels(preds, sizes)
regression = sum((p["boxes"] - t).abs().mean() for p, t in zip(preds, truth))
loss = regression + 5 * areas.mean()
loss.backward()
