"""Explicit heat steps update the rod through an `interior` view; rebinding it would freeze the rod."""
# kind: saved-modified
# compare: conductivity.grad; loss; rod.u

# %% setup
import torch
torch.manual_seed(0)
conductivity = torch.full((5,), 0.8, requires_grad=True)
measured = torch.linspace(1.0, 0.0, 7)

class Rod:
    def __init__(self, n, hot_end):
        self.u = torch.zeros(n)
        self.u[0] = hot_end
        self.u[n // 2] = 0.5

    def advance(self, k, dt=0.2):
        interior = self.u[1:-1]
        curvature = self.u[2:] - 2 * interior + self.u[:-2]
        radiated = 0.3 * interior.clone() ** 4
        interior += dt * (k * curvature - radiated)

# %% check
rod = Rod(7, hot_end=1.0)
for _ in range(4):
    rod.advance(conductivity)
loss = torch.dist(rod.u, measured)
loss.backward()
