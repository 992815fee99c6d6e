"""One step of Gaussian elimination loops over the rows below the pivot and edits each."""
# kind: view-write
# compare: rhs.grad; loss; reduced

# %% setup
import torch
torch.manual_seed(0)
A = torch.randn(3, 3) + 3 * torch.eye(3)
rhs = torch.randn(3, 2, requires_grad=True)

# %% check
reduced = rhs.clone()
factors = (A[1:, 0] / A[0, 0]).tolist()
for i, f in enumerate(factors, start=1):
    reduced[i] -= f * reduced[0]
loss = reduced.pow(2).sum()
loss.backward()
