"""A hand-written cross entropy assumes that casting to float gives it a private copy."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: lm_head.weight.grad; lm_head.bias.grad; loss

# %% setup
import torch
from torch import nn
torch.manual_seed(0)
lm_head = nn.Linear(4, 7)
hidden, gold = torch.randn(5, 4), torch.randint(0, 7, (5,))

def stable_nll(scores, target):
    work = scores.float()  # upcast in case of half precision
    work -= work.detach().amax(1, keepdim=True)  # <- writes
    picked = work[torch.arange(len(target)), target]
    return (work.exp().sum(1).log() - picked).mean()

# %% check
logits = lm_head(hidden)
z_penalty = logits.logsumexp(1).pow(2).mean()  # <- saves
loss = stable_nll(logits, gold) + 0.1 * z_penalty
loss.backward()
