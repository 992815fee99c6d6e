"""One scratch buffer serves every sample; a write to another slice still bumps the shared version."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: net.logits.grad; loss

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def put_sum(state):
    state[2] = state[0] + state[1]
    return state


def put_product(state):
    state[2] = state[0] * state[1]
    return state


RULES = [put_sum, put_product]


class RuleMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([0.3, -0.2]))

    def forward(self, batch):
        share = self.logits.softmax(0)
        result = torch.zeros(len(batch), 3)
        scratch = torch.zeros(len(batch), len(RULES), 3)
        for n in range(len(batch)):
            for r, rule in enumerate(RULES):
                scratch[n, r] = rule(batch[n].clone())  # <- writes
            result[n] = share[0] * scratch[n, 0] + share[1] * scratch[n, 1]  # <- saves
        return result


net = RuleMixer()
batch = torch.tensor([[1.0, 4.0, 0.0], [3.0, 2.0, 0.0]])
wanted = torch.tensor([5.0, 5.0])

# %% check
loss = F.mse_loss(net(batch)[:, 2], wanted)
loss.backward()
