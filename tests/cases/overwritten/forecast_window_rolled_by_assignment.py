"""A multi-step forecaster feeds its prediction back into the input window."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: model[0].weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.2)
series = torch.sin(torch.arange(8.0) * 0.6 + torch.rand(6, 1) * 6)

# %% check
for epoch in range(2):
    window = series[:, :5].clone()
    preds = []
    for h in range(3):
        nxt = model(window)  # <- saves
        preds.append(nxt)
        window[:, :-1] = window[:, 1:].clone()  # <- writes
        window[:, -1:] = nxt  # <- writes
    loss = F.mse_loss(torch.cat(preds, 1), series[:, 5:])
    opt.zero_grad()
    loss.backward()
    opt.step()
