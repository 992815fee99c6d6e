"""Character LSTM whose state helper calls detach() and throws the result away."""
# kind: graph-reused
# rewrite: fix
# verify: no reference
# compare: lm.emb.weight; lm.lstm.weight_hh_l0; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class CharLM(nn.Module):
    def __init__(self, vocab=12):
        super().__init__()
        self.emb = nn.Embedding(vocab, 6)
        self.lstm = nn.LSTM(6, 10)
        self.out = nn.Linear(10, vocab)
        self.state = (torch.zeros(1, 3, 10), torch.zeros(1, 3, 10))

    def cut_history(self):
        for part in self.state:
            part = part.detach()

    def forward(self, tokens):
        y, self.state = self.lstm(self.emb(tokens), self.state)  # <- saves
        return self.out(y)

lm = CharLM()
opt = torch.optim.SGD(lm.parameters(), lr=0.5)
text = torch.randint(0, 12, (16, 3))

# %% check
for i in range(0, 15, 5):
    lm.cut_history()
    logits = lm(text[i:i + 5])
    loss = F.cross_entropy(logits.flatten(0, 1),
                           text[i + 1:i + 6].flatten())
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
    opt.step()
