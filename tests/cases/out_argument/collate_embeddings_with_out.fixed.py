"""A recommender concatenates embeddings into a preallocated tensor."""
# kind: out-argument
# compare: users.weight; items.weight; mlp.weight; mlp.bias

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

users, items, mlp = nn.Embedding(4, 2), nn.Embedding(5, 2), nn.Linear(4, 1)
opt = torch.optim.SGD([*users.parameters(), *items.parameters(), *mlp.parameters()], lr=0.1)
u, i, rating = torch.tensor([0, 1, 3]), torch.tensor([4, 2, 2]), torch.tensor([5.0, 1.0, 3.0])

# %% check
for epoch in range(3):
    pair = torch.cat([users(u), items(i)], dim=1)
    loss = F.mse_loss(mlp(pair).squeeze(1), rating)
    opt.zero_grad()
    loss.backward()
    opt.step()
