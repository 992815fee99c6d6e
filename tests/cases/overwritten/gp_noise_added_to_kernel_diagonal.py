"""Gaussian process likelihood: observation noise goes onto the diagonal of an RBF kernel."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: gp.log_ell.grad; gp.log_noise.grad; nll

# %% setup
import torch
torch.manual_seed(0)
from torch import nn
X, y = torch.randn(5, 2), torch.randn(5, 1)

class GP(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_ell = nn.Parameter(torch.zeros(2))
        self.log_noise = nn.Parameter(torch.tensor(-1.0))

    def kernel(self, a, b):
        return (  # <- saves
            (a[:, None] - b[None])
            .div(self.log_ell.exp())
            .square()
            .sum(-1)
            .mul(-0.5)
            .exp()
        )

    def forward(self, X, y):
        K = self.kernel(X, X)
        K.diagonal().add_(self.log_noise.exp())  # <- writes
        L = torch.linalg.cholesky(K)
        return 0.5 * (y * torch.cholesky_solve(y, L)).sum() + L.diagonal().log().sum()

gp = GP()

# %% check
nll = gp(X, y)
nll.backward()
