import json

import pytest
import torch

import fewfire as ff
from fewfire.bench import dense
from fewfire.bench.workloads import Workload, training_step
from fewfire.cli import main


@pytest.mark.parametrize(
    "options", [{}, {"recurrent": False, "surrogate": "cutoff"}, {"surrogate": "uncut"}, {"adaptive": True}]
)
def test_the_dense_loop_computes_the_same_step(options):
    workload = Workload((30, 24, 24), steps=20, batch=3, input_rate=0.2, rate=0.1, **options)
    model, x, labels = workload.build()
    parameters, results = list(model.eval().parameters()), []
    for logits in (
        lambda: model(ff.Events.from_dense(x))[0],
        lambda: dense.dense_logits(model, x, dense.neuron_step(workload)),
    ):
        results.append([training_step(logits, parameters, labels)(), *(p.grad for p in parameters)])
    torch.testing.assert_close(*results)


def test_bench_reports_the_activity_that_it_was_asked_for(capsys):
    assert (
        main(["bench", "--network", "40-32", "--steps", "20", "--batch", "4", "--rate", "0.05", "--json"])
        == 0
    )
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["firing"] == pytest.approx(0.05, rel=0.1)
    assert result["speedup"] == result["dense_ms"]["median"] / result["fewfire_ms"]["median"]


@pytest.mark.parametrize("arguments", [["--rate", "2"], ["--network", "700"], ["--steps", "100000000"]])
def test_bench_refuses_impossible_settings(arguments, capsys):
    assert main(["bench", *arguments]) == 1
    assert "expected" in capsys.readouterr().err
