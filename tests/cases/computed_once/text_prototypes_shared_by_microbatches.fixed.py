"""Class prototypes are encoded once per update and used by every accumulated micro-batch."""
# kind: graph-reused
# compare: text[0].weight; image.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

text, image = mlp(4, 3), nn.Linear(5, 3)
opt = torch.optim.SGD([*text.parameters(), *image.parameters()], lr=0.4)
prompts = torch.randn(4, 4)
xs, ys = torch.randn(2, 3, 4, 5), torch.randint(0, 4, (2, 3, 4))

# %% check
for big_x, big_y in zip(xs, ys):
    opt.zero_grad()
    protos = text(prompts)
    for x, y in zip(big_x, big_y):
        loss = F.cross_entropy(image(x) @ protos.T, y) / 3
        loss.backward(retain_graph=True)
    opt.step()
