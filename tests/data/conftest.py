import sys

import platformdirs
import pytest


@pytest.fixture(autouse=True)
def _no_downloads_and_no_home(monkeypatch, tmp_path_factory):
    monkeypatch.setitem(sys.modules, "tonic", None)
    home = tmp_path_factory.getbasetemp()
    monkeypatch.setattr(platformdirs, "user_data_path", lambda name: home / "home" / name)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name, ensure_exists: home)
