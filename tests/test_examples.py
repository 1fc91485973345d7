import importlib

import pytest


@pytest.mark.parametrize("name", ["custom_neuron", "plain_loop", "streaming_keywords", "with_lightning"])
def test_example_learns(name, tmp_path, monkeypatch):
    example = importlib.import_module(f"examples.{name}")
    monkeypatch.chdir(tmp_path)
    assert example.main() > 0.85
