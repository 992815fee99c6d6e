"""Spiking network that resets the membrane through .data after the surrogate gradient has saved it."""
# kind: silent-write
# compare: snn.fc_in.weight.grad; snn.fc_in.weight; snn.readout.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, threshold):
        ctx.save_for_backward(v)
        ctx.threshold = threshold
        return (v > threshold).float()

    @staticmethod
    def backward(ctx, grad):
        v, = ctx.saved_tensors
        return grad / (1 + 5 * (v - ctx.threshold).abs()) ** 2, None

class LIF(nn.Module):
    def __init__(self, beta=0.9, threshold=1.0):
        super().__init__()
        self.beta, self.threshold = beta, threshold
        self.v = 0.0

    def forward(self, current):
        self.v = self.beta * self.v + current
        spikes = Spike.apply(self.v, self.threshold)
        self.v = self.v - spikes * self.threshold
        return spikes

class SNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc_in, self.lif, self.readout = nn.Linear(8, 12), LIF(), nn.Linear(12, 3)

    def forward(self, spike_train):
        self.lif.v = 0.0
        return torch.stack([self.readout(self.lif(self.fc_in(x))) for x in spike_train]).mean(0)

snn = SNN()
opt = torch.optim.SGD(snn.parameters(), lr=0.5)
inputs, targets = torch.bernoulli(torch.full((6, 10, 8), 0.5)), torch.randint(3, (10,))

# %% check
for epoch in range(2):
    opt.zero_grad()
    loss = F.cross_entropy(snn(inputs), targets)
    loss.backward()
    opt.step()
