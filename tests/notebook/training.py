"""The cells of a notebook whose model has a fault."""

from inplace_magic import last_report

IMPORTS = "import torch, torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0);"
NET = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 4), nn.Linear(4, 1)
    def forward(self, x):
        h = self.first(x).tanh()
        h += 1
        return self.last(h)"""
DATA = "x = torch.randn(16, 2)\ny = x.sum(1, keepdim=True)"
OPTIMIZER = "opt = torch.optim.SGD(model.parameters(), lr=0.1)"
TRAIN = """losses = []
for step in range(20):
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.item())"""


def run_all(notebook, *cells):
    for cell in cells:
        notebook.run(cell)


def assert_trains(notebook):
    assert notebook.error is None and last_report().ok
    assert notebook["losses[-1] < losses[0] / 2"]
