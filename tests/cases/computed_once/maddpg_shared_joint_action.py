"""MADDPG actor updates that share one joint-action tensor between all agents."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: actors[0][0].weight; actors[1][0].weight; actors[2][2].weight

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

N = 3
actors = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), nn.Tanh()) for _ in range(N)]
critics = [nn.Sequential(nn.Linear(N * 6, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(N)]
actor_opts = [torch.optim.SGD(a.parameters(), lr=1.0) for a in actors]
obs = torch.randn(N, 12, 4)                  # agent, batch, features
state = obs.transpose(0, 1).reshape(12, -1)

# %% check
for update in range(2):
    moves = []
    for i in range(N):
        moves.append(actors[i](obs[i]))  # <- saves
    joint = torch.cat(moves, dim=1)

    for i in range(N):
        value = critics[i](torch.cat([state, joint], dim=1))
        actor_loss = -value.mean()
        actor_opts[i].zero_grad()
        actor_loss.backward(retain_graph=True)
        actor_opts[i].step()  # <- writes
