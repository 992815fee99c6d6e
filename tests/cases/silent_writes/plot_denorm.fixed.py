# kind: silent-write
# compare: dec.weight
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
dec = nn.Linear(4, 6)
opt = torch.optim.SGD(dec.parameters(), lr=0.1)
z, target = torch.randn(3, 4), torch.rand(3, 6)
def to_image(t):
    img = t.detach().cpu().numpy().copy()
    img *= 255
    return img.astype(np.uint8)
# %% check
shots = []
for it in range(3):
    out = torch.sigmoid(dec(z))
    shots.append(to_image(out))
    loss = F.mse_loss(out, target)
    opt.zero_grad()
    loss.backward()
    opt.step()
