"""Prototype classifier whose Lightning callback moves the class prototypes just before backward."""
# kind: silent-write
# compare: model.encoder[0].weight; model.encoder[2].weight; model.prototypes

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import lightning as L
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)

class ProtoNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 4))
        self.register_buffer("prototypes", F.normalize(torch.randn(3, 4), dim=1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        z = F.normalize(self.encoder(x), dim=1)
        self.last_batch = z.detach(), y
        logits = F.linear(z, self.prototypes) / 0.3
        return F.cross_entropy(logits, y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

class PrototypeEMA(L.Callback):
    def on_after_backward(self, trainer, module):
        z, y = module.last_batch
        for c in y.unique().tolist():
            moved = 0.6 * module.prototypes[c] + 0.4 * z[y == c].mean(0)
            module.prototypes.data[c] = F.normalize(moved, dim=0)

model = ProtoNet()
loader = DataLoader(TensorDataset(torch.randn(24, 6), torch.randint(3, (24,))), batch_size=8)

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False,
                    callbacks=[PrototypeEMA()])
trainer.fit(model, loader)
