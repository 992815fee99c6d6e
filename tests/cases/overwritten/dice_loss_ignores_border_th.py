"""A Dice loss zeroes the probabilities of unlabelled pixels."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: seg.weight.grad; loss

# %% setup
import torch as th
th.manual_seed(1)

def dice(logits, target, ignore=255):
    prob = th.sigmoid(logits).squeeze(1)  # <- saves
    void = target == ignore
    prob[void] = 0  # <- writes
    truth = (target == 1).float()
    return 1 - 2 * (prob * truth).sum() / (prob.sum() + truth.sum())

seg = th.nn.Conv2d(2, 1, 3, padding=1)
scans = th.randn(2, 2, 6, 6)
labels = th.randint(0, 2, (2, 6, 6))
labels[:, 0] = 255

# %% check
loss = dice(seg(scans), labels)
loss.backward()
