"""An adversarial step moves the input before autograd.grad asks for the weights' gradient."""
# kind: saved-modified
# compare: weight_grad; x

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

net = nn.Linear(4, 3)
x = torch.randn(5, 4, requires_grad=True)
y = torch.tensor([0, 1, 2, 1, 0])

# %% check
loss = F.cross_entropy(net(x), y)
(direction,) = torch.autograd.grad(loss, inputs=[x], retain_graph=True)
(weight_grad,) = torch.autograd.grad(loss, inputs=[net.weight])
with torch.no_grad():
    x += 0.3 * direction.sign()
