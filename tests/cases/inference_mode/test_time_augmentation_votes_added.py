"""A flipped prediction is added to one that was made under inference_mode."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: votes

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 6), nn.Tanh(), nn.Linear(6, n_out))

class Predictor:
    def __init__(self):
        self.net = mlp(6, 3).eval()

    def __call__(self, x):
        with torch.inference_mode():
            return self.net(x).softmax(1)

predict = Predictor()
signals = torch.randn(4, 6)

# %% check
votes = predict(signals)
for view in (signals.flip(1), signals.roll(1, 1)):
    votes += predict(view)  # <- writes
answer = votes.argmax(1)
