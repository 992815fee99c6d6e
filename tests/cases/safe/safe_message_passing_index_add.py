"""Graph messages are summed with index_add_, and the sums are then averaged and rectified in place."""
# kind: safe
# compare: message.weight.grad; nodes.grad

# %% setup
import torch
import torch.nn as nn
torch.manual_seed(0)

message = nn.Linear(3, 3)
nodes = torch.randn(4, 3, requires_grad=True)
source, target = torch.tensor([[0, 1, 2, 3, 3], [1, 2, 0, 0, 1]])

# %% check
inbox = torch.zeros(4, 3)
inbox.index_add_(0, target, message(nodes[source]))
inbox /= torch.bincount(target, minlength=4).clamp_(min=1)[:, None]
inbox += nodes
inbox.relu_()
inbox.pow(2).sum().backward()
