"""Self-distillation that scores student features with the EMA teacher's head and updates the EMA before backward."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: student.encoder[0].weight.grad; student.encoder[0].weight; teacher.head.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 10), nn.GELU())
        self.head = nn.Linear(10, 4)

@torch.no_grad()
def update_ema(ema_model, model, decay=0.7):
    torch._foreach_lerp_(  # <- writes
        [p.data for p in ema_model.parameters()],
        [p.data for p in model.parameters()],
        1 - decay,
    )

def cross_head_kd(feat, x):
    with torch.no_grad():
        soft = teacher.head(teacher.encoder(x)).softmax(-1)
    cross_logits = teacher.head(feat)  # <- saves
    return F.kl_div(cross_logits.log_softmax(-1), soft, reduction="batchmean")

student, teacher = Net(), Net().requires_grad_(False)
opt = torch.optim.SGD(student.parameters(), lr=0.3)
data = [(torch.randn(12, 6) * 2, torch.randint(4, (12,))) for _ in range(3)]

# %% check
for x, y in data:
    feat = student.encoder(x + 0.1 * torch.randn_like(x))
    loss = F.cross_entropy(student.head(feat), y) + 2.0 * cross_head_kd(feat, x)
    update_ema(teacher, student)
    opt.zero_grad()
    loss.backward()
    opt.step()
