"""Relaxing atoms under a learned potential; forces come from autograd.grad with create_graph."""
# kind: saved-modified
# compare: grads[0]; grads[1]; loss; pos

# %% setup
import torch
torch.manual_seed(0)
stiffness = torch.tensor(1.5, requires_grad=True)
quartic = torch.tensor(0.2, requires_grad=True)
start = torch.randn(4, 2, requires_grad=True)
relaxed = torch.randn(4, 2) * 0.3

def energy(r):
    r2 = torch.sum(r ** 2, dim=1)
    return (0.5 * stiffness * r2 + quartic * r2 * r2).sum()

# %% check
pos = start.clone()
for it in range(3):
    (slope,) = torch.autograd.grad(energy(pos), pos, create_graph=True)
    pos = pos - 0.05 * slope
loss = (pos - relaxed).pow(2).mean()
grads = torch.autograd.grad(loss, [stiffness, quartic])
