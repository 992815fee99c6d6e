"""The textbook Cholesky loop, used for a log-determinant."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: B.grad; logdet; L

# %% setup
import torch
torch.manual_seed(0)
B = torch.randn(3, 3, requires_grad=True)

def cholesky(A):
    n = A.size(0)
    L = torch.zeros_like(A)
    for i in range(n):
        for j in range(i + 1):
            s = torch.dot(L[i, :j], L[j, :j]) if j else 0.0  # <- saves
            if i == j:
                L[i, i] = torch.sqrt(A[i, i] - s)  # <- writes
            else:
                L[i, j] = (A[i, j] - s) / L[j, j]  # <- saves  # <- writes
    return L

# %% check
L = cholesky(B @ B.T + torch.eye(3))
logdet = 2 * L.diagonal().log().sum()
logdet.backward()
