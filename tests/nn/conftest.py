import pytest

import fewfire as ff


@pytest.fixture(params=["reference", "cpu"], scope="module")
def backend(request):
    """Runs a test on each backend that needs no GPU. tests/gpu puts the same table through Triton."""
    return request.param


@pytest.fixture
def on_backend(backend):
    with ff.backend(backend):
        yield
