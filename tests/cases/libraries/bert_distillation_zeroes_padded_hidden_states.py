"""Layer-wise BERT distillation that zeroes the padded positions of each hidden state."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: student.bert.encoder.layer[0].output.dense.weight.grad; student.classifier.weight; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification
torch.manual_seed(0)

def tiny_bert(layers):
    return BertForSequenceClassification(BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=layers, num_attention_heads=2,
        intermediate_size=32, max_position_embeddings=16, initializer_range=0.2))

teacher, student = tiny_bert(4).eval(), tiny_bert(2).train()
opt = torch.optim.SGD(student.parameters(), lr=0.05)
mask = (torch.arange(8) < torch.tensor([[8], [5], [3]])).long()
batch = {"input_ids": torch.randint(1, 50, (3, 8)) * mask, "attention_mask": mask,
         "labels": torch.tensor([0, 1, 1])}

def strip_padding(hidden, attention_mask):
    hidden[attention_mask == 0] = 0.0  # <- writes
    return hidden

def hidden_loss(student_states, teacher_states, attention_mask):
    return sum(F.mse_loss(strip_padding(s, attention_mask), strip_padding(t, attention_mask))
               for s, t in zip(student_states[1:], teacher_states[2::2]))

# %% check
for step in range(2):
    with torch.no_grad():
        t_out = teacher(**batch, output_hidden_states=True)
    s_out = student(  # <- saves
        **batch,
        output_hidden_states=True,
    )
    loss = s_out.loss + hidden_loss(s_out.hidden_states, t_out.hidden_states, batch["attention_mask"])
    opt.zero_grad()
    loss.backward()
    opt.step()
