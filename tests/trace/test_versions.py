"""Reading a graph must run none of its hooks, whether or not PyTorch has `SavedTensor.data`."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from inplace_magic import autograd_check
from inplace_magic.torch_compat.torch_api import UnsupportedTorchError
from inplace_magic.torch_compat.versions import READS_SLOTS
from tests.support import check

only_old = pytest.mark.skipif(READS_SLOTS, reason="for torch before 2.11")


@pytest.mark.parametrize("hooked", ["in the check", "around the check", "before the check", "slot"])
def test_an_unpack_hook_runs_only_for_backward(hooked):
    unpacked = []
    pair = (torch.Tensor.detach, lambda packed: unpacked.append(1) or packed)
    weight = torch.ones(3, requires_grad=True)

    def forward():
        with saved_tensors_hooks(*pair):
            return weight.exp().sum()

    def with_hooked_slot():
        result = weight.exp()
        result.grad_fn._raw_saved_result.register_hooks(*pair)
        return result.sum()

    def passes(loss):
        loss.backward(retain_graph=True)
        loss.backward()

    if hooked == "around the check":
        with saved_tensors_hooks(*pair):
            check(lambda: passes(weight.exp().sum()))
    elif hooked == "before the check":
        loss = forward()
        check(lambda: passes(loss))
    else:
        check(lambda: passes(with_hooked_slot() if hooked == "slot" else forward()))
    assert len(unpacked) == 2


@only_old
def test_a_graph_from_before_the_check_is_a_named_blind_spot():
    hidden = torch.ones(3, requires_grad=True).exp()
    report = check(lambda: hidden.add_(1).sum().backward())
    assert [finding.kind for finding in report.findings] == ["saved-modified"]
    assert any("Before torch 2.11" in words for words in report.blind_spots)


@only_old
def test_the_light_check_says_what_it_needs():
    with pytest.raises(UnsupportedTorchError, match=r"2\.11"), autograd_check(light=True):
        pass
