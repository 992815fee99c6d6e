"""The HMM forward table is filled in place, but logsumexp only saves a fresh sum and its own result."""
# kind: safe
# compare: trans.grad; emit.grad; nll

# %% setup
import torch
torch.manual_seed(0)
trans = torch.randn(3, 3, requires_grad=True)
emit = torch.randn(3, 4, requires_grad=True)
obs = [0, 2, 3, 1, 2]

# %% check
log_A, log_B = trans.log_softmax(1), emit.log_softmax(1)
alpha = torch.empty(len(obs), 3)
alpha[0] = log_B[:, obs[0]]
for t, symbol in enumerate(obs[1:], start=1):
    prev = alpha[t - 1]
    alpha[t] = torch.logsumexp(prev[:, None] + log_A, dim=0)
    alpha[t] += log_B[:, symbol]
nll = -alpha[-1].logsumexp(0)
nll.backward()
