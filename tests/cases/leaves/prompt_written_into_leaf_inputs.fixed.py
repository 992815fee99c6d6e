"""A trained prompt is written into a leaf of inputs; no_grad would stop it learning."""
# kind: leaf-write
# compare: prompt; head.weight; head.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

prompt = nn.Parameter(torch.randn(1, 3))
head = nn.Linear(3, 2)
opt = torch.optim.SGD([prompt, *head.parameters()], lr=0.3)
data = [(torch.randn(4, 3), torch.tensor(i % 2)) for i in range(3)]
def build_inputs(tokens):
    inputs = torch.zeros(5, 3)
    # initialise
    inputs[:1] = prompt
    inputs[1:] = tokens
    return inputs

# %% check
for tokens, label in data:
    loss = F.cross_entropy(head(build_inputs(tokens).tanh().mean(0)), label)
    opt.zero_grad()
    loss.backward()
    opt.step()
