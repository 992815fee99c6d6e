"""Adversarial weight perturbation that sums the clean and perturbed losses into one backward."""
# kind: silent-write
# compare: net[0].weight.grad; net[0].weight; net[2].weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class AWP:
    def __init__(self, model, gamma):
        self.params = [p for name, p in model.named_parameters() if "weight" in name]
        self.gamma = gamma

    def attack(self, loss):
        grads = torch.autograd.grad(loss, self.params, retain_graph=True)
        self.backup = [p.detach().clone() for p in self.params]
        for p, g in zip(self.params, grads):
            p.data += self.gamma * p.data.norm() * g / (g.norm() + 1e-12)

    def restore(self):
        for p, saved in zip(self.params, self.backup):
            p.data.copy_(saved)

net = nn.Sequential(nn.Linear(6, 14), nn.Tanh(), nn.Linear(14, 3))
awp = AWP(net, gamma=0.2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
data = [(torch.randn(10, 6), torch.randint(3, (10,))) for _ in range(3)]

# %% check
for x, y in data:
    opt.zero_grad()
    clean_loss = F.cross_entropy(net(x), y)
    clean_loss.backward(retain_graph=True)
    awp.attack(clean_loss)
    adv_loss = F.cross_entropy(net(x), y)
    adv_loss.backward()
    awp.restore()
    opt.step()
