"""Features in (name, tensor) pairs are weighted in place and then summed."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: a.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

a, b = nn.Linear(4, 3), nn.Linear(4, 3)
x, y = torch.randn(6, 4), torch.rand(6, 3)
weights = {"image": 0.7, "text": 0.3}

# %% check
features = [("image", torch.tanh(a(x))), ("text", torch.tanh(b(x)))]  # <- saves
for name, feature in features:
    feature *= weights[name]  # <- writes
loss = F.mse_loss(sum(f for _, f in features), y)
loss.backward()
