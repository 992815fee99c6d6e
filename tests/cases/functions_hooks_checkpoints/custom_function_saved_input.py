"""A custom weighting Function is applied at two scales while its motion input is halved in between."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: frame.grad; raw_motion.grad; loss; motion

# %% setup
import torch
torch.manual_seed(0)

class Fade(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pixels, speed):
        ctx.save_for_backward(pixels, speed)
        return pixels / (1 + speed ** 2)

    @staticmethod
    def backward(ctx, g):
        pixels, speed = ctx.saved_tensors
        d = 1 + speed ** 2
        return g / d, -2 * g * pixels * speed / d ** 2

frame = torch.randn(4, 4, requires_grad=True)
raw_motion = torch.randn(4, 4, requires_grad=True)

# %% check
motion = raw_motion * 2
loss = 0
for level in range(2):
    faded = Fade.apply(frame, motion)  # <- saves
    loss = loss + faded.pow(2).mean()
    motion *= 0.5  # <- writes
loss.backward()
