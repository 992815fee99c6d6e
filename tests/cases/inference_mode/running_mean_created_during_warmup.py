"""A lazily created running mean is born in an inference-mode warm-up and updated in training."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: centre.mean; x.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class Centre(nn.Module):
    mean = None

    def forward(self, x):
        if self.mean is None:
            self.mean = x.detach().mean(0)
        else:
            self.mean.lerp_(x.detach().mean(0), 0.1)  # <- writes
        return x - self.mean

centre = Centre()
x = torch.randn(4, 3, requires_grad=True)

# %% check
with torch.inference_mode():
    centre(torch.randn(4, 3))
centre(x).pow(2).mean().backward()
