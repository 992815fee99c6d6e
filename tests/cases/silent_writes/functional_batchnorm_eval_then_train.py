"""A hand-written norm layer used in eval mode and then in train mode before one backward."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: norm.running_mean; layer.weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Norm(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(n))
        self.register_buffer("running_var", torch.ones(n))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)  # <- saves writes

layer, norm = nn.Linear(4, 3), Norm(3)
xa, xb = torch.randn(8, 4), torch.randn(8, 4) * 3 + 2

# %% check
norm.eval()
a = norm(layer(xa))
norm.train()
b = norm(layer(xb))
loss = F.mse_loss(a, b)
loss.backward()
