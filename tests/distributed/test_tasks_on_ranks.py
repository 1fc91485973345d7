"""Targets for each step, with holes and weights, on two ranks against one process."""

from torch.testing import assert_close

import fewfire as ff
from fewfire.training.runs.progress import Progress
from tests.distributed.cases import launch
from tests.training import signals

PLAIN = {"optimizer": "sgd", "batch_size": 3, "epochs": 5, "schedule": "constant", "warmup": 0}
MIXED = {
    "model.layers": [{"cell": "delta-rnn", "units": 4}, {"cell": "lif", "units": 4}],
    "rate_penalty": 1,
    "delta_penalty": 1,
}
CASES = {
    "regress": ("regress", {"memory": "64MB"}, {}),
    "weighted": ("label-steps", {"class_weights": [1, 5], **MIXED}, {}),
    "frozen": ("regress", {"cell": "lif", "hidden": [4, 4], "freeze": [0]}, {"mode": "shard"}),
    "staged": ("label-steps", {"clip": 0}, {"mode": "pipeline", "stages": [1, 1], "accumulate": 1}),
}


def train_each(data, home, workers):
    for name, (kind, changes, spread) in CASES.items():
        recipe = signals.recipe(
            data, kind, **PLAIN, **changes, **spread if workers > 1 else {}, workers=workers
        )
        ff.training.train(recipe, home / name, callback=lambda entry: entry["epoch"] == 2)


def on_ranks(data, home):
    ff.training.report.results.write = lambda *_: None
    train_each(data, home, workers=2)


def test_ranks_train_and_stop_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setattr(ff.training.report.results, "write", lambda *_: None)
    data = signals.write(tmp_path / "data")
    launch(on_ranks, 2, data, tmp_path / "ranks")
    train_each(data, tmp_path / "alone", workers=1)
    for name in CASES:
        runs = [Progress.load(tmp_path / where / name) for where in ("ranks", "alone")]
        figures = [
            [{k: v for k, v in entry.items() if k.startswith("train_")} for entry in run.history]
            for run in runs
        ]
        assert len(figures[0]) == 2
        assert_close(*figures, rtol=1e-4, atol=1e-5)
        assert_close(*(run.weights for run in runs), rtol=1e-4, atol=1e-5)
