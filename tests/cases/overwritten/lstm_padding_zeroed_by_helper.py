"""LSTM outputs are zeroed at padding by a helper; batches are sorted by length."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: model.lstm.weight_hh_l0; model.head.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def zero_padding(states, pad):
    states.masked_fill_(pad[..., None], 0.0)  # <- writes

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.lstm = nn.LSTM(4, 6, batch_first=True)
        self.head = nn.Linear(6, 2)

    def forward(self, tokens):
        states, _ = self.lstm(self.embed(tokens))  # <- saves
        zero_padding(states, tokens == 0)
        return self.head(states.sum(1))

model = Classifier()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
tokens, labels = torch.randint(1, 10, (30, 4, 6)), torch.randint(0, 2, (30, 4))
tokens[22:, :, 3:] = 0   # longest first, so only the last batches are padded

# %% check
for x, y in zip(tokens, labels):
    loss = F.cross_entropy(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
