"""One label tensor is scored under two different masks by a loss helper."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: logits.grad; loss

# %% setup
import torch
import torch.nn.functional as F
torch.manual_seed(0)
logits = torch.randn(2, 6, 9, requires_grad=True)
labels = torch.randint(0, 9, (2, 6))
position = torch.arange(6).repeat(2, 1)

def span_loss(scores, gold, keep):
    gold = gold.reshape(-1)
    gold.masked_fill_(~keep.reshape(-1), -100)  # <- writes
    return F.cross_entropy(  # <- saves
        scores.flatten(0, 1), gold, ignore_index=-100
    )

# %% check
front = span_loss(logits, labels, position < 4)
back = span_loss(logits, labels, position >= 2)
loss = front + 0.5 * back
loss.backward()
