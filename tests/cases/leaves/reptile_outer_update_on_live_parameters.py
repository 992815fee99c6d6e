"""Reptile on sine tasks whose outer update moves the meta-parameters with autograd on."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# compare: meta_model[0].weight; meta_model[2].weight; learner[2].weight.grad

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import copy
torch.manual_seed(0)

def sample_task():
    amplitude, phase = 0.5 + 2 * torch.rand(1), 3.14 * torch.rand(1)
    x = torch.rand(10, 1) * 6 - 3
    return x, amplitude * torch.sin(x + phase)

def adapt(model, x, y, steps=3):
    learner = copy.deepcopy(model)
    inner_opt = torch.optim.SGD(learner.parameters(), lr=0.02)
    for _ in range(steps):
        inner_opt.zero_grad()
        F.mse_loss(learner(x), y).backward()
        inner_opt.step()
    return learner

def move_towards(model, learner, step_size):
    adapted = learner.state_dict()
    for name, param in model.named_parameters():
        param += step_size * (adapted[name]  # <- writes
                              - param.detach())

meta_model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

# %% check
for episode in range(3):
    learner = adapt(meta_model, *sample_task())
    move_towards(meta_model, learner, step_size=0.5 * (1 - episode / 3))
