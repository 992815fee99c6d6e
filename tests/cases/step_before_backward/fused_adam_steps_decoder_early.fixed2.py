"""A fused Adam steps the decoder before the encoder's own loss has gone back through it."""
# kind: silent-write
# compare: encoder.weight.grad; decoder.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

encoder, decoder = nn.Linear(5, 2), nn.Linear(2, 5)
opt_dec = torch.optim.Adam(decoder.parameters(), lr=0.3, fused=True)
x = torch.randn(6, 5)

# %% check
rebuilt = decoder(encoder(x))
F.mse_loss(rebuilt, x).backward(retain_graph=True, inputs=list(decoder.parameters()))
opt_dec.step()
rebuilt = decoder(encoder(x))
F.l1_loss(rebuilt, x).backward(inputs=list(encoder.parameters()))
