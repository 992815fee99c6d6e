"""Loss modules are spliced in after conv layers of a net built from a config list; L-BFGS drives a closure."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: img; img.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class StyleTap(nn.Module):
    target = None
    def forward(self, x):
        flat = x.view(x.size(1), -1)
        gram = torch.mm(flat, flat.t()) / x.numel()  # <- saves
        if self.target is None:
            self.target = gram.detach()
        self.loss = 100 * F.mse_loss(gram, self.target)
        return x

def backbone(widths):
    layers, c = [], 3
    for w in widths:
        layers += [nn.Conv2d(c, w, 3, padding=1), nn.ReLU(inplace=True)]
        c = w
    return nn.Sequential(*layers)

net, taps = nn.Sequential(), []
for layer in backbone([4, 4]).requires_grad_(False):
    net.append(layer)
    if isinstance(layer, nn.Conv2d):
        taps.append(StyleTap())
        net.append(taps[-1])
net(torch.rand(1, 3, 6, 6))
img = nn.Parameter(torch.randn(1, 3, 6, 6))

# %% check
optimizer = torch.optim.LBFGS([img], max_iter=3)
def evaluate():
    optimizer.zero_grad()
    net(img)  # <- writes
    loss = 0
    for tap in taps:
        loss += tap.loss
    loss.backward()
    return loss
optimizer.step(evaluate)
