"""An FIR filter shifts its tap line through .data, after the plain assignment raised."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: taps.grad; loss; out

# %% setup
import torch
torch.manual_seed(0)
taps = torch.randn(3, requires_grad=True)
samples, clean = torch.randn(6), torch.randn(6)

class Fir:
    def __init__(self, taps):
        self.taps = taps
        self.line = torch.zeros(len(taps))

    def __call__(self, sample):
        self.line.data.copy_(  # <- writes
            torch.cat([sample.view(1), self.line[:-1]])
        )
        return torch.dot(self.taps, self.line)  # <- saves

# %% check
fir = Fir(taps)
out = torch.stack([fir(s) for s in samples])
loss = (out - clean).pow(2).mean()
loss.backward()
