"""The probabilities that a compiled model returns are masked in place by the eager training loop."""
# kind: saved-modified
# rewrite: fix
# verify: no trial
# observed: partly
# compare: net[0].weight; net[2].weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 3), nn.Sigmoid())
fast = torch.compile(net, backend="aot_eager")
opt = torch.optim.SGD(net.parameters(), lr=0.5)
data = [(torch.randn(5, 4), torch.rand(5, 3), torch.rand(5, 3) > 0.3) for _ in range(3)]

# %% check
for x, y, known in data:
    probs = fast(x)  # <- saves
    probs *= known  # <- writes
    loss = F.mse_loss(probs, y * known)
    opt.zero_grad()
    loss.backward()
    opt.step()
