"""DINO-style loss that centres teacher logits produced under inference mode."""
# kind: inference-write
# rewrite: fix
# verify: no reference
# compare: student[0].weight; student[2].weight.grad; dino_loss.center

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
torch.manual_seed(0)

class DINOLoss(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.register_buffer("center", torch.zeros(dim))

    def forward(self, student_out, teacher_out):
        batch_center = teacher_out.mean(0)
        teacher_out -= self.center  # <- writes
        targets = F.softmax(teacher_out / 0.1, dim=-1)
        self.center.mul_(0.9).add_(batch_center, alpha=0.1)
        return -(targets * F.log_softmax(student_out / 0.3, dim=-1)).sum(-1).mean()

student = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 5))
teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.9))
dino_loss = DINOLoss(5)
opt = torch.optim.SGD(student.parameters(), lr=0.1)

@torch.inference_mode()
def teacher_forward(view):
    return teacher(view)

def augment(x):
    return x + 0.2 * torch.randn_like(x)

# %% check
for x in torch.randn(3, 10, 8):
    loss = dino_loss(student(augment(x)), teacher_forward(augment(x)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    teacher.update_parameters(student)
