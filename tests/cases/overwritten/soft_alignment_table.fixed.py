"""A smoothed sequence alignment fills its table with logaddexp of neighbouring cells."""
# kind: saved-modified
# compare: emb_a.grad; emb_b.grad; score; table

# %% setup
import torch
torch.manual_seed(0)
emb_a = torch.randn(3, 2, requires_grad=True)
emb_b = torch.randn(4, 2, requires_grad=True)
GAP = 0.7

# %% check
sim = emb_a @ emb_b.t()
n, m = sim.shape
table = torch.zeros(n + 1, m + 1)
table[:, 0] = -GAP * torch.arange(n + 1)
table[0, :] = -GAP * torch.arange(m + 1)
for i in range(1, n + 1):
    for j in range(1, m + 1):
        up, left, diag = table[i - 1, j], table[i, j - 1], table[i - 1, j - 1]
        skip = torch.logaddexp(up.clone(), left.clone()) - GAP
        table[i, j] = torch.logaddexp(
            diag + sim[i - 1, j - 1],
            skip,
        )
score = table[-1, -1]
score.backward()
