"""A simulator is burnt in under inference mode; a learned kick is then added to its velocities."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: kick.grad; loss; sim['v']

# %% setup
import torch
torch.manual_seed(0)
kick = torch.tensor([0.3, -0.1], requires_grad=True)
x0, v0 = torch.randn(4, 2), torch.randn(4, 2)

@torch.inference_mode()
def burn_in(x, v, steps=5, dt=0.1):
    for _ in range(steps):
        v = v - dt * x
        x = x + dt * v
    return {"x": x, "v": v}

# %% check
sim = burn_in(x0, v0)
sim["v"] += kick  # <- writes
ahead = sim["x"] + 0.5 * sim["v"]
loss = ahead.pow(2).mean()
loss.backward()
