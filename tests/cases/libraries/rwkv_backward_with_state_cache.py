"""A Hugging Face RWKV model left in eval mode writes its recurrent state in place; the fault is in the library."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.head.weight.grad; model.rwkv.embeddings.weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

from transformers import RwkvConfig, RwkvForCausalLM
config = RwkvConfig(vocab_size=20, context_length=8, hidden_size=8, num_hidden_layers=2, rescale_every=0, use_cache=True)
model = RwkvForCausalLM(config).eval()
for p in model.parameters():
    nn.init.normal_(p, std=0.3)
ids = torch.randint(0, 20, (2, 5))

# %% check
out = model(input_ids=ids, labels=ids)  # <- saves writes
loss = out.loss
loss.backward()
