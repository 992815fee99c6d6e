"""Modified Gram-Schmidt edits each column through a short name; rebinding the name would leave Q unchanged."""
# kind: saved-modified
# compare: W.grad; loss; Q

# %% setup
import torch
torch.manual_seed(0)
W = torch.randn(4, 3, requires_grad=True)
target = torch.randn(4, 3)

# %% check
Q = W.clone()
for k in range(Q.shape[1]):
    v = Q[:, k]
    for j in range(k):
        q = Q[:, j].clone()
        overlap = q @ v.clone()
        v -= overlap * q
    size = v.clone().norm()
    v /= size
loss = (Q - target).pow(2).sum()
loss.backward()
