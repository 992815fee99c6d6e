"""A regression head drops its last axis with squeeze_."""
# kind: saved-modified
# compare: enc.weight.grad; loss

# %% setup
import torch as T
T.manual_seed(3)

enc = T.nn.Linear(4, 1)
frames, steering = T.randn(3, 6, 4), T.rand(3, 6)

# %% setup
def predict(clip):
    angle = T.tanh(enc(clip))
    angle = angle.squeeze(-1)
    return angle

# %% check
loss = sum((predict(c) - s).abs().mean() for c, s in zip(frames, steering))
loss.backward()
