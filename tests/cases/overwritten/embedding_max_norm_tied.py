# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: emb.weight.grad; enc.weight.grad
# %% setup
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
emb, enc = nn.Embedding(5, 3, max_norm=1.0), nn.Linear(3, 3)
pos, neg = torch.tensor([1, 2]), torch.tensor([3, 4])
# %% check
s_pos = emb.weight @ enc(emb(pos)).t()  # <- saves
s_neg = emb.weight @ enc(emb(neg)).t()  # <- writes
(s_pos.logsumexp(0) - s_neg.logsumexp(0)).sum().backward()
