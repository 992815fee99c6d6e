"""Known word vectors are copied into rows of a new embedding."""
# kind: leaf-write
# rewrite: fix
# verify: no reference
# set: first blind set
# compare: tagger.emb.weight; tagger.out.weight

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

class Tagger(nn.Module):
    def __init__(self, vocab, vectors):
        super().__init__()
        self.emb, self.out = nn.Embedding(len(vocab), 3), nn.Linear(3, 2)
        for i, word in enumerate(vocab):
            if word in vectors:
                self.emb.weight[i] = vectors[word]  # <- writes

    def forward(self, ids):
        return self.out(self.emb(ids))

vocab = ["<unk>", "cat", "sat", "mat"]
glove = {"cat": torch.randn(3), "mat": torch.randn(3)}

# %% check
tagger = Tagger(vocab, glove)
opt = torch.optim.SGD(tagger.parameters(), lr=0.5)
for _ in range(2):
    opt.zero_grad()
    F.cross_entropy(tagger(torch.tensor([1, 2, 3])), torch.tensor([0, 1, 0])).backward()
    opt.step()
