# kind: saved-modified
# rewrite: choice
# set: aimed at the rules
# compare: net[0].weight
# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(3,4), nn.Tanh(), nn.Linear(4,2)); opt = torch.optim.SGD(net.parameters(), .1); obs = torch.randn(3,5,3); R = torch.randn(3,5)
def rollout(ep):
    return [net(s).log_softmax(0)[0] for s in obs[ep]]  # <- saves
# %% check
for ep in range(3):
    log_probs = rollout(ep)
    for t in range(5):
        opt.zero_grad()
        (-log_probs[t] * R[ep,t]).backward()
        opt.step()  # <- writes
