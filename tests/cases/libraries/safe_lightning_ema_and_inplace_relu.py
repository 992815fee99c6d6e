"""Lightning module with an in-place ReLU and a weight average that is updated inside training_step."""
# kind: safe
# compare: model.net[0].weight; model.shadow

# %% setup
import lightning as L
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Smoothed(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))
        self.register_buffer("shadow", self.net[0].weight.detach().clone())

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch), batch)
        self.shadow.lerp_(self.net[0].weight.detach(), 0.1)
        loss *= 0.5
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

model = Smoothed()

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4))
