"""The third axis of a rotation frame is written with out= into the frame's last row."""
# kind: out-argument
# compare: six.grad; loss; R

# %% setup
import torch
torch.manual_seed(0)
import torch.nn.functional as F
six = torch.randn(2, 3, requires_grad=True)
R_true = torch.linalg.qr(torch.randn(3, 3)).Q

# %% check
e1 = F.normalize(six[0], dim=0)
e2 = F.normalize(six[1] - (e1 @ six[1]) * e1, dim=0)
R = torch.zeros(3, 3)
R[2] = torch.linalg.cross(e1, e2)
R[0], R[1] = e1, e2
loss = (R - R_true).pow(2).sum()
loss.backward()
