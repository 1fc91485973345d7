import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from matplotlib.figure import Figure

import fewfire as ff
from fewfire.training import plots, train
from tests.training import toy

NAMES = ["<script>alert(1)", '$\\bad{$ & "{{7}}"', "猫"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_report_stands_alone_and_names_stay_text(reports, tmp_path):
    for k, name in enumerate(NAMES):
        toy.write_class(tmp_path / "data" / name, k, 12)
    run = train(toy.recipe(tmp_path / "data", cell="delta-gru"), tmp_path / "<b>run")
    page = Page((run.folder / "report.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "link"}
    for expected in [*NAMES, "<b>run", f"{run.metrics['test_accuracy']:.1%}", "reference", "DeltaGRU"]:
        assert expected in page.text
    assert len(page.links) == 8
    drawn = set()
    for link in page.links:
        kind, content = link.split(",")
        assert kind == "data:image/svg+xml;base64"
        drawn |= set(ElementTree.fromstring(base64.b64decode(content)).itertext())
    assert drawn >= set(NAMES)


def test_a_dense_model_without_held_out_data_has_a_report(reports, folder, tmp_path):
    with pytest.warns(UserWarning, match="no validation data"):
        train(toy.recipe(folder / "train", cell="lstm", validation=0, test=0, epochs=1), tmp_path)
    assert "no data" in Page((tmp_path / "report.html").read_text("utf-8")).text


def test_a_raster_shows_what_was_sent_by_one_sample(ax):
    dense = torch.zeros(4, 2, 5)
    dense[1, 1, 3], dense[2, 1, 0], dense[3, 0, 4] = 1, -0.5, 1
    plots.raster(ff.Events.from_dense(dense.requires_grad_()), sample=1, ax=ax)  # Lists the zeros too.
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 3]], [[2, 0]]]


def test_curves_show_the_history(trained, ax):
    history = trained.metrics["history"]
    plots.learning_curves(history, "loss", ax=ax)
    assert list(ax.lines[1].get_ydata()) == [entry["validation_loss"] for entry in history]


def test_bars_show_a_profile(ax):
    layer = ff.nn.LIF(10, 4)
    with ff.backend("reference"), ff.profile(layer) as counted:
        layer(ff.Events.from_dense(torch.eye(10)[:, None]))
    assert [bar.get_width() for bar in plots.operations(counted, ax=ax).patches] == [40, 4]
