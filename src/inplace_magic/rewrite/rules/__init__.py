"""The rules, in families. Each takes a `Case`, and yields candidates or raises `Declined`.

A rule's docstring shows code before and after its first candidate, and a test runs both. Those
examples may use the following names.

Setup:
    import numpy as np
    import torch
    import torch.nn.functional as F
    from torch import nn

    x = torch.randn(4, 2)
    w = torch.linspace(1, 2, 6).requires_grad_()
    model, gen, dis = (nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)) for _ in range(3))
    rnn = nn.RNNCell(2, 2)
    w_opt = torch.optim.SGD([w], lr=0.1)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    gen_opt = torch.optim.SGD(gen.parameters(), lr=0.1)
    dis_opt = torch.optim.SGD(dis.parameters(), lr=0.1)
    rnn_opt = torch.optim.SGD(rnn.parameters(), lr=0.1)
"""
