"""FGM on BERT's tied word embeddings: each .data write comes after the backward that needed them."""
# kind: safe
# compare: embeddings.weight; embeddings.weight.grad; adv_loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from transformers import BertConfig, BertForMaskedLM
torch.manual_seed(0)

model = BertForMaskedLM(BertConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1,
                                   num_attention_heads=2, intermediate_size=32,
                                   max_position_embeddings=12))
embeddings = model.get_input_embeddings()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
MASK = 1

class FGM:
    def __init__(self, weight, eps=0.5):
        self.weight, self.eps = weight, eps

    def attack(self):
        self.backup = self.weight.data.clone()
        self.weight.data.add_(self.eps * self.weight.grad / self.weight.grad.norm())

    def restore(self):
        self.weight.data = self.backup

def mask_tokens(ids):
    labels = ids.clone()
    chosen = torch.rand(ids.shape) < 0.3
    labels[~chosen] = -100
    ids[chosen] = MASK
    return {"input_ids": ids, "labels": labels}

fgm = FGM(embeddings.weight)
corpus = torch.randint(2, 40, (8, 10))

# %% check
model.train()
for ids in corpus.split(4):
    batch = mask_tokens(ids)
    opt.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    fgm.attack()
    adv_loss = model(**batch).loss
    adv_loss.backward()
    fgm.restore()
    opt.step()
