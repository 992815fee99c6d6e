"""A trainer with three optimizers hides a protected attribute from an adversary."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: first blind set
# compare: t.enc[0].weight; t.clf.weight; t.adv[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

class FairTrainer:
    def __init__(self):
        self.enc, self.clf, self.adv = mlp(5, 4), nn.Linear(4, 2), mlp(4, 2)
        self.opt_enc = torch.optim.SGD(self.enc.parameters(), lr=0.3)
        self.opt_clf = torch.optim.SGD(self.clf.parameters(), lr=0.3)
        self.opt_adv = torch.optim.SGD(self.adv.parameters(), lr=0.3)

    def train_step(self, x, y, group):
        z = self.enc(x)
        leak = F.cross_entropy(self.adv(z), group)  # <- saves
        self.opt_adv.zero_grad()
        leak.backward(retain_graph=True)
        self.opt_adv.step()  # <- writes

        loss = F.cross_entropy(self.clf(z), y) - 0.5 * leak
        self.opt_enc.zero_grad()
        self.opt_clf.zero_grad()
        loss.backward()
        self.opt_enc.step()
        self.opt_clf.step()
        return loss.item()

# %% setup
t = FairTrainer()
loader = [(torch.randn(8, 5), torch.randint(0, 2, (8,)), torch.randint(0, 2, (8,))) for _ in range(3)]

# %% check
history = [t.train_step(*batch) for batch in loader]
