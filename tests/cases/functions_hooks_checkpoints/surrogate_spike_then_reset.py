"""A surrogate-gradient spike Function saves the membrane potential, which is then reset."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# set: second blind set
# compare: fc.weight; fc.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0.5).float()
    @staticmethod
    def backward(ctx, grad):
        (v,) = ctx.saved_tensors
        return grad / (1 + 3 * (v - 0.5).abs()) ** 2
fc = nn.Linear(3, 4)
opt = torch.optim.SGD(fc.parameters(), lr=0.3)
inputs, rate = torch.randn(5, 2, 3), torch.rand(2, 4)

# %% check
for epoch in range(3):
    mem, spikes = torch.zeros(2, 4), []
    for x in inputs:
        mem = 0.9 * mem + fc(x)
        s = Spike.apply(mem)  # <- saves
        mem[s.bool()] = 0  # <- writes
        spikes.append(s)
    loss = F.mse_loss(torch.stack(spikes).mean(0), rate)
    opt.zero_grad()
    loss.backward()
    opt.step()
