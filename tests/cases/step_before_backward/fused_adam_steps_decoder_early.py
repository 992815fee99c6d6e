"""A fused Adam steps the decoder before the encoder's own loss has gone back through it."""
# kind: silent-write
# rewrite: fix
# verify: verified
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
rebuilt = decoder(encoder(x))  # <- saves
F.mse_loss(rebuilt, x).backward(retain_graph=True, inputs=list(decoder.parameters()))
opt_dec.step()  # <- writes
F.l1_loss(rebuilt, x).backward(inputs=list(encoder.parameters()))
