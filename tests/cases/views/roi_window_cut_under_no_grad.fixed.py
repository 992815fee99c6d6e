"""The window round a heatmap's peak is cut under no_grad, then a learned patch is added into it."""
# kind: view-write
# compare: patch.grad; gain.grad; loss; heat

# %% setup
import torch
torch.manual_seed(0)
patch = torch.randn(2, 2, requires_grad=True)
gain = torch.tensor(1.3, requires_grad=True)
raw, label = torch.rand(5, 5), torch.rand(5, 5)

# %% check
heat = gain * raw
with torch.no_grad():
    top, left = divmod(heat[:-1, :-1].argmax().item(), 4)
window = heat.narrow(0, top, 2).narrow(1, left, 2)
window.add_(patch)
loss = (heat - label).square().sum()
loss.backward()
