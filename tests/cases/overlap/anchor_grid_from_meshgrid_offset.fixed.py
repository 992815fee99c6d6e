"""Sampling coordinates from meshgrid get a learned per-pixel flow added in place."""
# kind: overlap-write
# compare: flow.grad; loss; xs; ys

# %% setup
import torch
torch.manual_seed(0)
flow = (0.1 * torch.randn(2, 3, 4)).requires_grad_()
image, wanted = torch.rand(1, 1, 3, 4), torch.rand(1, 1, 3, 4)

# %% check
ys, xs = torch.meshgrid(
    torch.linspace(-0.8, 0.8, 3), torch.linspace(-0.8, 0.8, 4), indexing="ij"
)
xs = xs + flow[0]
ys = ys + flow[1]
grid = torch.stack((xs, ys), dim=-1)[None]
warped = torch.nn.functional.grid_sample(image, grid, align_corners=True)
loss = (warped - wanted).pow(2).mean()
loss.backward()
