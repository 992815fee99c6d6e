"""A table of distances is preallocated with requires_grad=True and filled in a loop."""
# kind: leaf-write
# compare: prototypes.grad; distances

# %% setup
import torch
torch.manual_seed(0)

prototypes = torch.randn(3, 2, requires_grad=True)
samples = torch.randn(5, 2)

# %% check
distances = torch.zeros(5, 3)
for k in range(3):
    distances[:, k] = (samples - prototypes[k]).pow(2).sum(1)
distances.min(1).values.mean().backward()
