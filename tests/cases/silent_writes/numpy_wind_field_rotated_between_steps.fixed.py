"""A tracer is pushed by a wind kept in NumPy, which the weather model updates after each step."""
# kind: silent-write
# compare: coupling.grad; loss; position

# %% setup
import numpy as np
import torch
torch.manual_seed(0)
coupling = torch.tensor([[0.9, 0.1], [-0.2, 0.7]], requires_grad=True)
landing = torch.tensor([1.0, 2.0])

class Weather:
    def __init__(self):
        self.wind = np.array([2.0, 0.5], dtype=np.float32)
        self.veer = np.array([[0.8, -0.6], [0.6, 0.8]], dtype=np.float32)

    def tick(self):
        self.wind[:] = self.veer @ self.wind

# %% check
weather = Weather()
position = torch.zeros(2)
for hour in range(3):
    velocity = coupling @ torch.tensor(weather.wind)
    position = position + 0.5 * velocity
    weather.tick()
loss = (position - landing).pow(2).sum()
loss.backward()
