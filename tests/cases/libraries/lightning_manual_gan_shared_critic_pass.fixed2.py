"""Lightning GAN with manual optimization that scores the fakes once for both players."""
# kind: saved-modified
# compare: gan.gen.weight; gan.critic[0].weight; gan.critic[2].weight

# %% setup
import lightning as L
import torch
import torch.nn as nn
torch.manual_seed(0)

class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.gen = nn.Linear(2, 3)
        self.critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def training_step(self, real, batch_idx):
        opt_g, opt_c = self.optimizers()
        fake = self.gen(torch.randn(len(real), 2))
        verdict = self.critic(fake)
        opt_c.zero_grad()
        self.manual_backward(verdict.mean() - self.critic(real).mean(), retain_graph=True,
                             inputs=list(self.critic.parameters()))
        opt_c.step()
        opt_g.zero_grad()
        self.manual_backward(-self.critic(fake).mean())
        opt_g.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.2) for part in (self.gen, self.critic)]

gan = GAN()
loader = torch.utils.data.DataLoader(torch.randn(12, 3) + 1, batch_size=4)

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False)
trainer.fit(gan, loader)
