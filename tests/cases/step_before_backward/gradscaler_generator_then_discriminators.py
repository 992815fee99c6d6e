"""Under AMP, the generator is stepped and then two discriminator losses, not detached, go back through it."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: gen[0].weight; gen[2].weight; d_a.weight; d_b.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

gen = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4))
d_a, d_b = nn.Linear(4, 1), nn.Linear(4, 1)
opt_g = torch.optim.SGD(gen.parameters(), lr=0.2)
opt_d = torch.optim.SGD([*d_a.parameters(), *d_b.parameters()], lr=0.2)
scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
data = torch.randn(3, 2, 6, 4)

# %% check
for sketch, photo in data:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        fake = gen(sketch)  # <- saves
        loss_g = (d_a(fake) - 1).pow(2).mean() + (d_b(fake) - 1).pow(2).mean()
        loss_a = d_a(fake).pow(2).mean() + (d_a(photo) - 1).pow(2).mean()
        loss_b = d_b(fake).pow(2).mean() + (d_b(sketch) - 1).pow(2).mean()
    opt_g.zero_grad()
    scaler.scale(loss_g).backward(retain_graph=True)
    scaler.step(opt_g)  # <- writes
    opt_d.zero_grad()
    scaler.scale(loss_a).backward(retain_graph=True)
    scaler.scale(loss_b).backward()
    scaler.step(opt_d)
    scaler.update()
