"""Style transfer computes its target Gram matrices once, with an extractor that is not frozen."""
# kind: graph-reused
# compare: canvas

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

layers = nn.ModuleList([nn.Conv2d(1, 2, 2), nn.Conv2d(2, 3, 2)]).eval()
def grams(img):
    result = []
    for layer in layers:
        img = torch.tanh(layer(img))
        flat = img.flatten(2)[0]
        result.append(flat @ flat.t())
    return result
style = torch.randn(1, 1, 4, 4)
canvas = torch.rand(1, 1, 4, 4, requires_grad=True)
opt = torch.optim.Adam([canvas], lr=0.05)

# %% check
targets = [g.detach() for g in grams(style)]
for step in range(4):
    loss = sum(F.mse_loss(g, t) for g, t in zip(grams(canvas), targets))
    opt.zero_grad()
    loss.backward()
    opt.step()
