"""The second output column of a regression head is made positive by assigning softplus back into it."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: head.weight.grad; loss; pred

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)
head = torch.nn.Linear(3, 2)
x, y = torch.randn(8, 3), torch.randn(8)

# %% check
pred = head(x)  # columns: mean, spread
pred[:, 1] = F.softplus(pred[:, 1]) + 1e-3  # <- saves, writes
loss = -torch.distributions.Normal(pred[:, 0], pred[:, 1]).log_prob(y).mean()
loss.backward()
