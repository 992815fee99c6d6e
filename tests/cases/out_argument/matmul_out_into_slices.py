"""Per-head projections are computed straight into slices of a preallocated result."""
# kind: out-argument
# rewrite: fix
# verify: no reference
# compare: heads.grad; loss; stacked

# %% setup
import torch
torch.manual_seed(0)
heads = torch.randn(3, 4, 2, requires_grad=True)
x = torch.randn(5, 4)

# %% check
stacked = torch.zeros(3, 5, 2)
for n in range(3):
    torch.matmul(  # <- writes
        x, heads[n],
        out=stacked[n],
    )
loss = stacked.tanh().pow(2).mean()
loss.backward()
