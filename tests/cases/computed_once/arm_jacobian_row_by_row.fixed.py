"""An arm's Jacobian is filled one row per autograd.grad call, all from one forward pass."""
# kind: graph-reused
# compare: J; tip

# %% setup
import torch
torch.manual_seed(0)
joints = torch.tensor([0.3, -0.6, 0.9], requires_grad=True)
links = torch.tensor([1.0, 0.7, 0.4])

def fingertip(q):
    heading = q.cumsum(0)
    return torch.stack([heading.cos(), heading.sin()]) @ links

# %% check
tip = fingertip(joints)
J = torch.zeros(2, 3)
for i, direction in enumerate(torch.eye(2)):
    J[i] = torch.autograd.grad(tip, joints, grad_outputs=direction, retain_graph=True)[0]
