"""The forget-gate quarter of each LSTM bias is filled with ones."""
# kind: leaf-write
# compare: lstm.weight_ih_l0; lstm.weight_hh_l0; lstm.bias_ih_l0; lstm.bias_hh_l0

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
torch.manual_seed(0)

def init_forget_gate(rnn):
    for name, param in rnn.named_parameters():
        if "bias" in name:
            n = param.size(0)
            with torch.no_grad():
                param[n // 4:n // 2].fill_(1.0)
x, y = torch.randn(4, 2, 2), torch.randn(4, 2, 3)

# %% check
lstm = nn.LSTM(2, 3)
init_forget_gate(lstm)
opt = torch.optim.SGD(lstm.parameters(), lr=0.3)
for epoch in range(2):
    opt.zero_grad()
    F.mse_loss(lstm(x)[0], y).backward()
    opt.step()
