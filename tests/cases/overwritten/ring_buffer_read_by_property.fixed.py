"""A delay line is read through a property and written through __setitem__ of a wrapper."""
# kind: saved-modified
# compare: net.weight; net.bias; delay.slots

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Delay:
    def __init__(self):
        self.slots, self.at = torch.randn(2, 3), 0
    @property
    def oldest(self):
        return self.slots[self.at]
    def __setitem__(self, key, value):
        self.slots[key] = value
        self.at = (key + 1) % 2
net, delay = nn.Linear(3, 3), Delay()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
signal = torch.randn(5, 3)

# %% check
for sample in signal:
    echo = net(delay.oldest.clone())
    delay[delay.at] = sample
    loss = F.mse_loss(echo, delay.slots.mean(0))
    opt.zero_grad()
    loss.backward()
    opt.step()
