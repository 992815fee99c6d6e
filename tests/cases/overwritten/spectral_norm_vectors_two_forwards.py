"""Hand-written spectral norm in a critic that is called on real and then fake data."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: critic[0].weight.grad; critic[2].weight.grad; critic[0].u; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class SNLinear(nn.Linear):
    def __init__(self, n_in, n_out):
        super().__init__(n_in, n_out)
        self.register_buffer("u", F.normalize(torch.randn(n_out), dim=0))
        self.register_buffer("v", F.normalize(torch.randn(n_in), dim=0))

    def forward(self, x):
        with torch.no_grad():     # one power iteration per call
            self.v.copy_(F.normalize(self.weight.t() @ self.u, dim=0))  # <- writes
            self.u.copy_(F.normalize(self.weight @ self.v, dim=0))  # <- writes
        sigma = torch.dot(self.u, torch.mv(self.weight, self.v))  # <- saves
        return F.linear(x, self.weight / sigma, self.bias)

critic = nn.Sequential(SNLinear(6, 10), nn.LeakyReLU(0.1), SNLinear(10, 1))
real, fake = torch.randn(8, 6) + 1, torch.randn(8, 6)

# %% check
on_real = F.relu(1 - critic(real)).mean()
on_fake = F.relu(1 + critic(fake)).mean()
loss = on_real + on_fake
loss.backward()
