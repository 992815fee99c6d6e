"""An auxiliary head reads the features that an in-place ELU then overwrites."""
# kind: saved-modified
# compare: net.body.weight.grad; net.aux.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.aux, self.main = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        self.act = nn.ELU()

    def forward(self, x):
        features = self.body(x)
        side = self.aux(features)
        return self.main(self.act(features)), side

net = TwoHeads()

# %% check
main, side = net(torch.randn(6, 3))
loss = main.pow(2).mean() + 0.3 * side.pow(2).mean()
loss.backward()
