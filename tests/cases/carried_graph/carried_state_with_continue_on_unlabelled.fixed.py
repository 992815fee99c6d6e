"""Unlabelled chunks advance the state and continue; the gradient may flow through them."""
# kind: graph-reused
# compare: rnn.weight_hh_l0; head.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

rnn, head = nn.RNN(2, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=0.3)
chunks = torch.randn(6, 2, 3, 2)
labels = [torch.randn(3, 1) if i not in (2, 4) else None for i in range(6)]

# %% check
h = None
for chunk, label in zip(chunks, labels):
    out, h = rnn(chunk, h)
    if label is None:
        continue
    loss = F.mse_loss(head(out[-1]), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
    h = h.detach()
