"""Features extracted under inference_mode are centred before a linear probe is fitted."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: probe.weight; feats

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

backbone, probe = mlp(5, 4), nn.Linear(4, 2)
opt = torch.optim.SGD(probe.parameters(), lr=0.5)
images, labels = torch.randn(12, 5), torch.randint(0, 2, (12,))

@torch.inference_mode()
def extract(data):
    return torch.cat([backbone(b) for b in data.split(4)])

# %% check
feats = extract(images)
feats -= feats.mean(0)  # <- writes
for _ in range(3):
    opt.zero_grad()
    F.cross_entropy(probe(feats), labels).backward()
    opt.step()
