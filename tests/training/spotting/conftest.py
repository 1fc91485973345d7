import pytest

from fewfire.data.spotting import loading, noises, streams
from fewfire.training import propose_recipe, train
from tests.training import words


@pytest.fixture(scope="module", autouse=True)
def _less_noise():
    """An hour of noise takes longer to make than the toy takes to train."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "_NOISE_SECONDS", 20)
        patch.setattr(loading, "_NOISE_STREAMS", {"validation": 1, "test": 3})
        patch.setattr(noises, "_TRACKS", 4)
        yield


@pytest.fixture(scope="session")
def whistles(tmp_path_factory):
    return words.write(tmp_path_factory.mktemp("whistles"))


@pytest.fixture(scope="module")
def recipe(whistles, _less_noise):
    folders = {"background": whistles / "noise", "other": whistles / "other", "group": "/([a-z]+)_[0-9]"}
    small = {"hidden": [32], "epochs": 6, "scenes": 160, "batch_size": 8, "learning_rate": 0.02, "bands": 16}
    small |= {"snr": [5, 30], "jitter": 0.5, "drop": 0, "colour": 1}
    return propose_recipe(whistles / "words", {"task.kind": "spot", **folders, **small})


@pytest.fixture(scope="module")
def spotter(recipe, tmp_path_factory):
    return train(recipe, tmp_path_factory.mktemp("runs") / "spotter")
