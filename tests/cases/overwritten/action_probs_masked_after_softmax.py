"""Policy that zeroes illegal moves in the softmax output and renormalises."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: policy.net[0].weight.grad; policy.net[2].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class MaskedPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 16), nn.ReLU(), nn.Linear(16, 9))

    def forward(self, board):
        probs = F.softmax(self.net(board), dim=-1)  # <- saves
        probs.masked_fill_(board != 0, 0.0)  # <- writes
        return probs / probs.sum(-1, keepdim=True)

policy = MaskedPolicy()
boards = torch.randint(-1, 2, (6, 9)).float()
played = torch.randint(0, 9, (6,))
boards[torch.arange(6), played] = 0      # the move played was a legal one
outcome = torch.tensor([1., -1., 1., 1., -1., 1.])

# %% check
chosen = policy(boards).gather(1, played[:, None]).squeeze(1)
loss = -(chosen.log() * outcome).mean()
loss.backward()
