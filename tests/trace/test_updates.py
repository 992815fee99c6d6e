"""An optimizer's update runs unobserved where it can, and is still blamed for what it spoils."""

import pytest
import torch
from torch import nn

from tests.support import check, summary


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "saved-modified"),
        ({"foreach": True}, "saved-modified"),
        ({"fused": True}, "silent-write"),
    ],
)
def test_a_step_that_spoils_the_graph_of_an_earlier_check_is_blamed(options, kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **options)
    losses = []

    def first():
        losses.append(model(torch.ones(2)).sum())

    def second():
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        losses[0].backward()

    check(first)
    saved_by = "losses.append(model(torch.ones(2)).sum())"
    assert summary(check(second)) == [(kind, ["optimizer.step()"], [saved_by])]
