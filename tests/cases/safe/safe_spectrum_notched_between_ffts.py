"""Bins are zeroed and halved between rfft and irfft, and the result is edited as well."""
# kind: safe
# compare: signal.grad; loss; filtered

# %% setup
import torch
torch.manual_seed(0)
signal = torch.randn(12, requires_grad=True)
clean = torch.randn(12)

# %% check
spec = torch.fft.rfft(signal * torch.hann_window(12))
spec[0] = 0
spec[4:] *= 0.5
torch.view_as_real(spec)[2, 1] = 0.0
filtered = torch.fft.irfft(spec, n=12)
spec.zero_()
filtered[:2].mul_(0.1)
filtered -= filtered.mean()
loss = (filtered - clean).pow(2).mean()
loss.backward()
