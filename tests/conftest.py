import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():  # Before anything imports Triton, as torch.compile does.
    os.environ.setdefault("TRITON_INTERPRET", "1")

if "PYTEST_XDIST_WORKER" in os.environ:  # Test processes share the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, for tests marked `realdata`."""
    folder = os.environ.get("FEWFIRE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set FEWFIRE_DATA to the folder that holds the public data sets")
    return Path(folder).resolve()
