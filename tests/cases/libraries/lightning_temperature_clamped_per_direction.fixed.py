"""Image-text contrastive LightningModule that clamps its learned temperature in each direction's loss."""
# kind: saved-modified
# compare: model.image_proj.weight; model.text_proj.weight; model.temp

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import lightning as L
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)

class DualEncoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.image_proj = nn.Linear(10, 6)
        self.text_proj = nn.Linear(7, 6)
        self.temp = nn.Parameter(torch.tensor(0.2))

    def info_nce(self, query, keys):
        with torch.no_grad():
            self.temp.clamp_(0.01, 0.5)
        logits = query @ keys.T / self.temp.clone()
        return F.cross_entropy(logits, torch.arange(len(query), device=self.device))

    def training_step(self, batch, batch_idx):
        image, text = batch
        v = F.normalize(self.image_proj(image), dim=-1)
        t = F.normalize(self.text_proj(text), dim=-1)
        loss = (self.info_nce(v, t) + self.info_nce(t, v)) / 2
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

model = DualEncoder()
loader = DataLoader(TensorDataset(torch.randn(18, 10), torch.randn(18, 7)), batch_size=6)

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, loader)
