"""With all steps moved last, the policy's loss would teach both world models to flatter it."""
# kind: saved-modified
# compare: policy[0].weight; dynamics[0].weight; reward[0].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

policy, dynamics, reward = mlp(3, 2), mlp(5, 3), mlp(3, 1)
opt_p, opt_d, opt_r = (torch.optim.SGD(m.parameters(), lr=0.3) for m in (policy, dynamics, reward))
replay = [(torch.randn(8, 3), torch.randn(8, 2), torch.randn(8, 3), torch.randn(8, 1)) for _ in range(3)]

# %% check
for s, a, s2, r in replay:
    imagined = dynamics(torch.cat([s, policy(s)], 1))
    p_loss = -reward(imagined).mean()
    opt_d.zero_grad()
    F.mse_loss(dynamics(torch.cat([s, a], 1)), s2).backward()
    opt_r.zero_grad()
    F.mse_loss(reward(s2), r).backward()
    opt_p.zero_grad()
    p_loss.backward(inputs=list(policy.parameters()))
    opt_d.step()
    opt_r.step()
    opt_p.step()
