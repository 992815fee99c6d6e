"""Points are max-pooled into pillars with scatter_reduce_, and pillars with no point are set to zero."""
# kind: saved-modified
# compare: point_net.weight.grad; loss; pillars

# %% setup
import torch
torch.manual_seed(0)
point_net = torch.nn.Linear(3, 2)
points = torch.randn(7, 3)
cell = torch.tensor([0, 0, 2, 2, 2, 4, 4])
wanted = torch.randn(5, 2)

# %% check
feats = point_net(points)
pillars = feats.new_full((5, 2), float("-inf"))
pillars.scatter_reduce_(
    0, cell[:, None].expand_as(feats), feats, reduce="amax", include_self=False
)
counts = torch.bincount(cell, minlength=5)
pillars = torch.where(counts[:, None] == 0, 0.0, pillars)
loss = (pillars - wanted).square().mean()
loss.backward()
