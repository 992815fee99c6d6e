"""A spectrum's magnitude is penalised, then it is conjugated through .imag to make a matched filter."""
# kind: saved-modified
# compare: pulse.grad; loss; response

# %% setup
import torch
torch.manual_seed(0)
pulse = torch.randn(8, requires_grad=True)
echo = torch.randn(8)

# %% check
spec = torch.fft.rfft(pulse)
ripple = spec.abs().var()
spec = spec.conj()
response = torch.fft.irfft(spec * torch.fft.rfft(echo), n=8)
loss = ripple - response[2]
loss.backward()
