import gc

import pytest
import torch


def pytest_collection_finish():
    """Each run of a comparison collects garbage, which need not visit the imports."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
