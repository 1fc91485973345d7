import pytest

from fewfire.cli import main
from fewfire.training import train
from fewfire.training.report import page
from tests.training import toy

_RENDER = page.render


@pytest.fixture(scope="package", autouse=True)
def _no_reports():
    """Drawing takes longer than training a toy, so only the tests that ask for `reports` do it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "render", lambda *_: "")
        yield


@pytest.fixture
def reports(monkeypatch):
    monkeypatch.setattr(page, "render", _RENDER)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="package")
def trained(folder, tmp_path_factory, _no_reports):
    return train(toy.recipe(folder, epochs=5), tmp_path_factory.mktemp("runs") / "toy")


@pytest.fixture
def fewfire(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Returns its output, or with `fails` its one line of error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        status = main([str(argument) for argument in arguments])
        out, error = capsys.readouterr()
        assert status == int(fails), error
        return error.splitlines()[-1] if fails else out

    return run
