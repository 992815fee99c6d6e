"""A stateful nn.LSTM layer stores its final (h, c) into persistent variables through an assign helper."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: layer.rnn.weight_hh_l0; layer.rnn.weight_ih_l0; layer.states[0].value; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Variable:
    def __init__(self, *shape):
        self.value = torch.zeros(shape)
    def assign(self, new):
        with torch.no_grad():
            self.value.copy_(new)  # <- writes

class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 4, batch_first=True)
        self.states = [Variable(1, 2, 4), Variable(1, 2, 4)]
    def forward(self, x):
        out, final = self.rnn(x, tuple(s.value for s in self.states))  # <- saves
        for s, new in zip(self.states, final):
            s.assign(new)
        return out

layer = Stateful()
opt = torch.optim.SGD(layer.parameters(), lr=0.5)
chunks = torch.randn(3, 2, 5, 3)

# %% check
for x in chunks:
    loss = (layer(x) - 0.5).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
