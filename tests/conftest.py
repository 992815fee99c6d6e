import gc
import os
import signal

import pytest
import torch

from tests.support import Notebook

torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it


@pytest.fixture
def notebook(small_heap):
    with Notebook() as opened:
        opened.run("import numpy as np, torch, torch.nn.functional as F\nfrom torch import nn")
        torch.manual_seed(0)
        yield opened


@pytest.fixture(scope="module")
def thawed_afterwards():
    yield
    gc.unfreeze()


@pytest.fixture
def small_heap(thawed_afterwards):
    """A trial searches every object that the collector knows, those of earlier tests too."""
    gc.collect()
    gc.freeze()
