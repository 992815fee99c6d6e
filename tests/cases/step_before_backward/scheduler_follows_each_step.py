"""An adversary's scheduler follows its step, so moving the step alone changes its learning rate."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: enc.weight; enc.bias; adversary[0].weight; adversary[0].bias; adversary[2].weight; adversary[2].bias; opt_adv.param_groups[0]["lr"]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

enc = nn.Linear(3, 4)
adversary = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
opt_enc, opt_adv = torch.optim.SGD(enc.parameters(), lr=0.2), torch.optim.SGD(adversary.parameters(), lr=0.4)
sched = torch.optim.lr_scheduler.ExponentialLR(opt_adv, 0.5)
x, group = torch.randn(8, 3), torch.rand(8, 1).round()

# %% check
for epoch in range(4):
    z = enc(x)
    adv_loss = F.binary_cross_entropy_with_logits(adversary(z.detach()), group)
    enc_loss = F.mse_loss(z[:, :3], x) - F.binary_cross_entropy_with_logits(adversary(z), group)  # <- saves
    opt_adv.zero_grad()
    adv_loss.backward()
    opt_adv.step()  # <- writes
    sched.step()
    opt_enc.zero_grad()
    enc_loss.backward()
    opt_enc.step()
