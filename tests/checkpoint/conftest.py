import pytest

import fewfire as ff


@pytest.fixture
def reference():
    with ff.backend("reference"):
        yield
