"""'Free' adversarial training that steps the persistent perturbation with autograd still on."""
# kind: leaf-write
# compare: model[0].weight; model[3].weight.grad; attack.delta

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class FreeAttack:
    def __init__(self, shape, eps):
        self.eps = eps
        self.delta = torch.zeros(shape, requires_grad=True)

    def __call__(self, images):
        return (images + self.delta).clamp(0, 1)

    @torch.no_grad()
    def ascend(self):
        stepped = self.delta + self.eps * self.delta.grad.sign()
        self.delta.copy_(stepped.clamp(-self.eps, self.eps))
        self.delta.grad.zero_()

model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(48, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
attack = FreeAttack((5, 1, 6, 6), eps=8 / 255)
loader = [(torch.rand(5, 1, 6, 6), torch.randint(4, (5,))) for _ in range(2)]

# %% check
for images, labels in loader:
    for replay in range(3):
        loss = F.cross_entropy(model(attack(images)), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        attack.ascend()
