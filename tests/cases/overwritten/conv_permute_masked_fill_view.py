# kind: saved-modified
# rewrite: fix
# verify: verified
# set: aimed at the rules
# compare: conv.weight.grad
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
conv = nn.Conv1d(2,3,1); img = torch.randn(2,2,5); pad = torch.rand(2,5,1) > .7
# %% check
att = torch.sigmoid(conv(img).transpose(1, 2))  # <- saves
att.masked_fill_(pad, 0)  # <- writes
att.transpose(1, 2).view(2, -1).pow(2).sum().backward()
