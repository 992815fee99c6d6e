"""A graph Laplacian's diagonal is set through as_strided on a negated copy of the saved weights."""
# kind: safe
# compare: coords.grad; loss; lap

# %% setup
import torch
torch.manual_seed(0)
coords = torch.randn(4, 2, requires_grad=True)
source = torch.randn(4)

def laplacian(w):
    n = len(w)
    lap = -w
    diag = lap.as_strided((n,), (n + 1,))
    diag.zero_()
    diag -= lap.sum(1)
    diag += 0.5
    return lap

# %% check
weights = torch.exp(-(coords[:, None] - coords).pow(2).sum(-1) / 4)
lap = laplacian(weights)
potential = torch.linalg.solve(lap, source)
loss = potential @ source
loss.backward()
