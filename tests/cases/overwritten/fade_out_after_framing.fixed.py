"""Frame energies come from an unfold view; the tail of the waveform is then faded through narrow."""
# kind: saved-modified
# compare: amps.grad; loss; wave

# %% setup
import torch
torch.manual_seed(0)
amps = torch.rand(3, requires_grad=True)
t = torch.linspace(0, 1, 16)
partials = torch.stack([torch.sin(6.283 * f * t) for f in (1, 2, 3)])
recording = torch.randn(16)

def frame_energy(x, size=4, hop=2):
    frames = x.unfold(-1, size, hop)
    return frames.clone().pow(2).mean(-1)

def fade_out(x, n):
    tail = x.narrow(-1, x.size(-1) - n, n)
    tail *= torch.linspace(1, 0, n)

# %% check
wave = amps @ partials
envelope_loss = (frame_energy(wave) - frame_energy(recording)).abs().mean()
fade_out(wave, 5)
loss = envelope_loss + torch.nn.functional.mse_loss(wave, recording)
loss.backward()
