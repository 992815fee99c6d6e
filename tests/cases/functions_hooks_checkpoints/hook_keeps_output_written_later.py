"""A hook keeps an activation for a sparsity penalty, which sees the later in-place gating."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: net.fc.weight; net.fc.bias; net.out.weight; net.out.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act, self.out = nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)
        self.register_buffer("keep", torch.tensor([1.0, 0.0, 2.0, 0.5]))
    def forward(self, x):
        h = self.act(self.fc(x))  # <- saves
        h *= self.keep  # <- writes
        return self.out(h)
net, taps = Net(), {}
net.act.register_forward_hook(lambda m, i, o: taps.update(act=o))
opt = torch.optim.SGD(net.parameters(), lr=0.2)
x, y = torch.randn(6, 3), torch.randn(6, 1)

# %% check
for step in range(3):
    loss = F.mse_loss(net(x), y) + 0.5 * taps["act"].abs().mean()  # only the units that are kept
    opt.zero_grad()
    loss.backward()
    opt.step()
