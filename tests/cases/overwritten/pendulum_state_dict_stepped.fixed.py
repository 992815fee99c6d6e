"""Fitting a pendulum's length and drag with semi-implicit Euler steps on a dict of state."""
# kind: saved-modified
# compare: length.grad; drag.grad; loss; state['theta']

# %% setup
import torch
torch.manual_seed(0)
length = torch.tensor(1.2, requires_grad=True)
drag = torch.tensor(0.3, requires_grad=True)
observed = torch.tensor([0.1, -0.2, 0.4])
G, DT = 9.81, 0.05

def step(s):
    gravity = -G / length * torch.sin(s["theta"])
    friction = -drag * s["omega"]
    s["omega"] = s["omega"] + DT * (gravity + friction)
    s["theta"] = s["theta"] + DT * s["omega"]

# %% check
state = {"theta": torch.tensor([0.3, -0.5, 0.9]), "omega": torch.zeros(3)}
for _ in range(5):
    step(state)
loss = (state["theta"] - observed).square().sum()
loss.backward()
