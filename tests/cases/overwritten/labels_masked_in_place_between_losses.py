"""Language-model loss split into a prompt part and an answer part by masking the labels."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: lm[0].weight.grad; lm[1].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def masked_loss(logits, labels, keep):
    """Summed token loss over the positions where keep is True."""
    flat = labels.view(-1)
    flat.masked_fill_(~keep.view(-1), -100)  # <- writes
    return F.cross_entropy(logits.view(-1, logits.size(-1)),  # <- saves
                           flat, reduction="sum")

lm = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
ids = torch.randint(0, 20, (3, 7))
is_prompt = torch.arange(6) < torch.tensor([[2], [3], [4]])

# %% check
labels = ids[:, 1:].clone()
logits = lm(ids[:, :-1])
prompt_loss = masked_loss(logits, labels, is_prompt)
answer_loss = masked_loss(logits, labels, ~is_prompt)
loss = (0.1 * prompt_loss + answer_loss) / labels.numel()
loss.backward()
