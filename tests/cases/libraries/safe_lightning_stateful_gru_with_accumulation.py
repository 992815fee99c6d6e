"""Stateful GRU under Lightning gradient accumulation, with state resets and weights re-pruned in place."""
# kind: safe
# compare: model.gru.weight_hh_l0; model.head.weight; model.state

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import lightning as L
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)

class StatefulLM(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 6)
        self.gru = nn.GRU(6, 8, batch_first=True)
        self.head = nn.Linear(8, 12)
        self.register_buffer("state", torch.zeros(1, 3, 8))
        self.register_buffer("keep", (torch.rand(24, 8) > 0.4).float())

    def training_step(self, batch, batch_idx):
        tokens, new_document = batch
        self.state[:, new_document] = 0
        out, h = self.gru(self.embed(tokens[:, :-1]), self.state)
        self.state = h.detach()
        logits = self.head(out)
        logits /= 2.0
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])

    def on_before_optimizer_step(self, optimizer):
        self.gru.weight_hh_l0.grad *= self.keep

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.gru.weight_hh_l0.data.mul_(self.keep)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

model = StatefulLM()
loader = DataLoader(TensorDataset(torch.randint(12, (12, 6)), torch.rand(12) < 0.4), batch_size=3)

# %% check
trainer = L.Trainer(max_epochs=1, accelerator="cpu", accumulate_grad_batches=2,
                    gradient_clip_val=1.0, logger=False, enable_checkpointing=False,
                    enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, loader)
