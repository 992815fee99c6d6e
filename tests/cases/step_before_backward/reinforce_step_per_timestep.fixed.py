# kind: saved-modified
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,2)); opt = torch.optim.SGD(net.parameters(), .1); obs = torch.randn(3,5,3); R = torch.randn(3,5)
# %% check
for ep in range(3):
    log_probs = []
    for s in obs[ep]:
        d = torch.distributions.Categorical(logits=net(s))
        log_probs.append(d.log_prob(d.sample()))
    opt.zero_grad()
    for lp, g in zip(log_probs, R[ep]):
        (-lp * g).backward()
    opt.step()
