"""Grad-CAM with a full backward hook on a layer that is followed by an in-place ReLU."""
# kind: view-write
# rewrite: fix
# verify: no reference
# compare: grabbed["grad"]; cnn.stem.weight.grad; score

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 3)
        self.last_conv = nn.Conv2d(4, 6, 3)
        self.relu = nn.ReLU(inplace=True)
        self.fc = nn.Linear(6, 3)

    def forward(self, x):
        x = self.relu(self.stem(x))
        x = self.last_conv(x)
        x = self.relu(x)  # <- writes
        return self.fc(x.mean(dim=(2, 3)))

cnn = SmallCNN().eval()
picture = torch.randn(1, 1, 9, 9)

# %% check
grabbed = {}
def keep_grad(module, grad_in, grad_out):
    grabbed["grad"] = grad_out[0]

cnn.last_conv.register_full_backward_hook(keep_grad)
score = cnn(picture)[0, 2]
score.backward()
channel_weights = grabbed["grad"].mean(dim=(2, 3))
