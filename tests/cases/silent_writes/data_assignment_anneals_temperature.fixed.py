"""A temperature is annealed by assigning to .data after the loss was built."""
# kind: silent-write
# compare: scores.grad; loss; temperature

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)

scores = torch.randn(5, 3, requires_grad=True)
temperature = torch.tensor([2.0])
labels = torch.tensor([0, 2, 1, 1, 0])

# %% check
loss = F.cross_entropy(scores / temperature, labels)
loss.backward()
temperature.data = temperature.data * 0.5
