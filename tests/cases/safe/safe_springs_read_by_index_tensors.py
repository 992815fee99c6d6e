"""A spring network is stepped in place; the nonlinear force only ever sees copies made by tensor indexing."""
# kind: safe
# compare: k.grad; loss; x

# %% setup
import torch
torch.manual_seed(0)
k = torch.tensor([2.0, 3.0, 1.5, 2.5], requires_grad=True)
src, dst = torch.tensor([0, 1, 2, 3]), torch.tensor([1, 2, 3, 0])
x0, goal = torch.randn(4, 2), torch.randn(4, 2)

# %% check
x, v = x0.clone(), torch.zeros(4, 2)
for _ in range(3):
    d = x[dst] - x[src]
    stretch = d.norm(dim=1, keepdim=True)
    pull = k[:, None] * (stretch - 1) * d / stretch
    v.index_put_((src,), 0.1 * pull, accumulate=True)
    v.index_put_((dst,), -0.1 * pull, accumulate=True)
    v[0] = 0
    x.add_(v, alpha=0.1)
loss = (x - goal).pow(2).sum()
loss.backward()
