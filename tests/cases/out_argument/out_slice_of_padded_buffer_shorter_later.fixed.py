"""The result goes into the front of a padded buffer, which is then read whole; lengths vary."""
# kind: out-argument
# compare: proj.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

proj = torch.randn(3, 2, requires_grad=True)
sentences = [torch.randn(n, 3) for n in (5, 2, 4)]
target = torch.randn(5, 2)

# %% check
for words in sentences:
    padded = torch.zeros(5, 2)
    padded[:len(words)] = torch.mm(words, proj)
    loss = F.mse_loss(padded, target)
    loss.backward()
