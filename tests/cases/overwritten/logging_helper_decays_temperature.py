"""A helper named like a logger also anneals the temperature, which the next term reads."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.weight; net.bias; state["tau"]

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(3, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.3)
x, y = torch.randn(6, 3), torch.randint(0, 4, (6,))
state, history = {"tau": torch.tensor(2.0)}, []
def log_metrics(loss):
    """Only records the loss."""
    history.append(loss.item())
    state["tau"].mul_(0.7)  # <- writes

# %% check
for step in range(4):
    logits = net(x)
    loss = F.cross_entropy(logits / state["tau"], y)  # <- saves
    log_metrics(loss)
    loss = loss + float(state["tau"]) * 0.1 * logits.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
