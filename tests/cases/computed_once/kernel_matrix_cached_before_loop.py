"""A kernel matrix with a learnable width is computed once, above the fitting loop."""
# kind: graph-reused
# rewrite: choice
# compare: log_width; alpha

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)

points, heights = torch.randn(6, 1), torch.randn(6)
log_width = torch.zeros((), requires_grad=True)
alpha = torch.randn(6, requires_grad=True)
opt = torch.optim.SGD([log_width, alpha], lr=0.05)

# %% check
distance = (points - points.T) ** 2
kernel = torch.exp(-distance / log_width.exp())  # <- saves
for step in range(4):
    opt.zero_grad()
    F.mse_loss(kernel @ alpha, heights).backward()
    opt.step()
