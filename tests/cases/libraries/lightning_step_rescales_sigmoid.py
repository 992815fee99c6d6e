"""Lightning rating model whose training_step stretches a sigmoid to five stars in place."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.net.weight; model.net.bias

# %% setup
import lightning as L
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Ratings(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        features, stars = batch
        guess = torch.sigmoid(self.net(features))  # <- saves
        guess *= 5  # <- writes
        return F.mse_loss(guess, stars)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)

model = Ratings()
rows = torch.utils.data.TensorDataset(torch.randn(8, 4), 5 * torch.rand(8, 1))

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=4))
