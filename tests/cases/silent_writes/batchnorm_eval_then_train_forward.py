"""Model scored with frozen BatchNorm statistics and then run in training mode before backward."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: net[0].weight.grad; net[1].weight.grad; net[1].running_mean; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8, momentum=0.5), nn.ReLU(), nn.Linear(8, 3))
clean = 3 * torch.randn(16, 5) + 1
perturbed = clean + torch.randn(16, 5)
y = torch.randint(0, 3, (16,))

# %% check
# perturbed inputs must not leak into the running statistics
net.eval()
robust_loss = F.cross_entropy(net(perturbed), y)  # <- saves

net.train()
clean_loss = F.cross_entropy(net(clean), y)  # <- writes

loss = clean_loss + robust_loss
loss.backward()
