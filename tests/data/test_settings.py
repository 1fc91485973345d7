import tomllib
from pathlib import Path

import pytest
import tomlkit

from fewfire.data import SOURCES, Settings


@pytest.mark.parametrize("source", SOURCES)
def test_settings_survive_toml(source):
    settings = Settings.of(source, classes=["yes", "café"], dt=0.02)
    assert Settings.of(**tomllib.loads(tomlkit.dumps(settings.to_dict()))) == settings


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("nmist", {}, "did you mean 'nmnist'"),
        ("fsdd", {"bnads": 8}, "did you mean 'bands'"),
        ("fsdd", {"encoding": "spike"}, "did you mean 'spikes'"),
        ("shd", {"bands": 8}, "does not apply"),
        ("shd", {"dt": "4ms"}, "dt to be a number"),
        ("shd", {"dt": float("nan")}, "dt to be a number"),
        ("shd", {"steps": 2.5}, "steps to be a whole number"),
        ("shd", {"steps": True}, "steps to be a whole number"),
        ("shd", {"classes": "yes"}, "a list of names"),
        ("shd", {"classes": ["a", "a"]}, "each class once"),
        ("shd", {"resize": [800]}, "or smaller"),
        ("events", {"sensor": [34, 34]}, "width, height, 1 or 2"),
        ("audio", {"sample_rate": 8000}, "high <= sample_rate / 2"),
    ],
)
def test_mistakes_are_named(source, changes, message):
    with pytest.raises(ValueError, match=message):
        Settings.of(source, **changes)


def test_inputs_are_the_published_ones():
    sizes = {"nmnist": 2312, "shd": 700, "ssc": 700, "dvs-gesture": 4608, "speech-commands": 16}
    assert {source: Settings.of(source).inputs for source in sizes} == sizes


def test_the_manual_has_every_source():
    manual = (Path(__file__).parents[2] / "docs/reference/data-sets.md").read_text("utf-8")
    assert [name for name in SOURCES if f"`{name}`" not in manual] == []
