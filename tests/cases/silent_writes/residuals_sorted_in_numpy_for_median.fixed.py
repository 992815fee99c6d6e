"""The median residual is logged by sorting a NumPy view of the residuals before backward."""
# kind: silent-write
# compare: coef.grad; loss

# %% setup
import numpy as np
import torch
torch.manual_seed(0)
t = torch.linspace(-1, 1, 7)
design = torch.stack([t ** k for k in range(3)], dim=1)
height = torch.randn(7)
coef = torch.randn(3, requires_grad=True)

def median_of(values):
    arr = values.detach().cpu().numpy()
    arr = np.sort(arr)
    return float(arr[len(arr) // 2])

# %% check
residual = design @ coef - height
loss = residual.pow(2).mean()
log = {"loss": loss.item(), "median": median_of(residual)}
loss.backward()
