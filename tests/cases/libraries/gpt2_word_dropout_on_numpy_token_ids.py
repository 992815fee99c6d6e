"""GPT-2 consistency training whose NumPy word dropout edits the ids the clean pass has already used."""
# kind: silent-write
# rewrite: fix
# verify: verified
# compare: model.transformer.wte.weight.grad; model.transformer.wte.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
import numpy as np
from transformers import GPT2Config, GPT2ForSequenceClassification
torch.manual_seed(0)

UNK = 1
rng = np.random.default_rng(0)
model = GPT2ForSequenceClassification(GPT2Config(
    vocab_size=40, n_positions=12, n_embd=16, n_layer=1, n_head=2, num_labels=3,
    pad_token_id=0, bos_token_id=2, eos_token_id=2, initializer_range=0.2, use_cache=False))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
corpus = rng.integers(3, 40, size=(8, 10))
labels = torch.randint(3, (8,))

def word_dropout(tokens, p=0.3):
    tokens[rng.random(tokens.shape) < p] = UNK  # <- writes
    return tokens

def classify(tokens):
    ids = torch.as_tensor(tokens)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits  # <- saves

# %% check
model.train()
for rows in rng.permutation(8).reshape(2, 4):
    tokens = corpus[rows]
    clean = classify(tokens)
    noisy = classify(word_dropout(tokens))
    loss = F.cross_entropy(clean, labels[rows]) + F.kl_div(
        noisy.log_softmax(-1), clean.detach().softmax(-1), reduction="batchmean")
    opt.zero_grad()
    loss.backward()
    opt.step()
