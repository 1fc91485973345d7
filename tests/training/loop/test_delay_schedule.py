import pytest
import torch
from matplotlib.figure import Figure

import fewfire as ff
from fewfire.data import load
from fewfire.training import load_run, plots, train
from fewfire.training.loop import delays
from fewfire.training.loop.fit import initial_model
from fewfire.training.recipes.settings import TrainSettings
from fewfire.training.report import page
from tests.training import toy

DELAYED = {"delays": 4, "recurrent_delays": 2, "readout_delays": 2, "norm": "batch", "dropout": 0.1}


def test_the_spread_falls_to_zero_and_even_one_epoch_ends_sharp():
    settings = TrainSettings(epochs=8, spread=0.5, spread_until=0.5, round_delays=0.25)
    assert [delays.spread(settings, epoch) for epoch in range(6)] == [0.5, 0.375, 0.25, 0.125, 0, 0]
    assert [delays.are_final(settings, epoch) for epoch in range(8)] == [False] * 6 + [True] * 2
    for epochs in (1, 2, 3):
        short = TrainSettings(epochs=epochs, spread_until=1, round_delays=0.01)
        assert (delays.spread(short, epochs - 1), delays.are_rounded(short, epochs - 1)) == (0, True)


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_delays_move_at_their_own_rate_and_never_decay(rate, folder, tmp_path):
    """One update of AdamW moves each parameter by its learning rate."""
    changes = {"epochs": 1, "batch_size": 24, "weight_decay": 5, "delay_learning_rate": rate}
    run = train(toy.recipe(folder, delays=4, **changes), tmp_path / "run")
    before = initial_model(run.recipe, load(run.recipe.data, folder))[0].input_delay
    moved = (run.model[0].input_delay - before).abs()
    assert moved.max().item() == pytest.approx(rate, rel=1e-4)
    assert moved.median().item() == pytest.approx(rate, rel=1e-2)


def test_resuming_in_any_phase_is_bit_for_bit_and_the_saved_model_is_the_validated_one(folder, tmp_path):
    recipe = toy.recipe(folder, epochs=5, spread_until=0.4, round_delays=0.4, **DELAYED)
    straight, spreads = train(recipe, tmp_path / "straight"), []
    for epoch in range(5):
        run = train(recipe, tmp_path / "stopped", resume=True, callback=lambda entry: True)
        saved, kept = (
            load_run(run.folder, backend="reference"),
            run.metrics["history"][run.metrics["best_epoch"] - 1],
        )
        assert saved.evaluate(saved.samples("validation")).loss == kept["validation_loss"]
        assert run.metrics["best_epoch"] >= min(epoch + 1, 4)
        spreads.append(saved.model[0].input_spread.item())
    assert spreads == [2, 1, 0, 0, 0]
    torch.testing.assert_close(saved.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert all(torch.equal(each, each.round()) for each in delays.parameters_of(saved.model))


def test_the_report_draws_maps_and_delays(folder, tmp_path, reports, monkeypatch):
    monkeypatch.setattr(page, "image", lambda *_: "")  # Other tests draw the rest of the page.
    layers = [{"conv": 3}, {"units": 6, "delays": 2}]
    run = train(toy.recipe(folder, layers=layers, epochs=1), tmp_path / "run")
    text = (run.folder / "report.html").read_text("utf-8")
    assert 'alt="maps of the layer 0 (LIF)"' in text
    assert 'alt="delays of the input of layer 1 (LIF)"' in text


def test_the_plots_show_the_numbers():
    x = torch.zeros(2, 1, 20, 2, 3)
    x[:, 0, 2:18], x[0, 0, 3, 1, 2] = 1, 7
    ax = plots.activity_maps(ff.Events.from_dense(x.flatten(2)), (20, 2, 3), ax=Figure().subplots())
    picture = ax.images[0].get_array()
    assert (picture.shape, picture[1, 6], picture.min()) == ((11, 15), 8, 2)
    layer = ff.nn.LIF(ff.connections.Delays(2, 2, per="source"), 1)
    layer.input_delay.data, layer.input_weight.data = torch.tensor([0.2, 1.9]), torch.tensor([[1.0], [-3.0]])
    counts, carried = plots.delays(layer, ax=Figure().subplots()).patches
    assert (list(counts.get_data().values), list(carried.get_data().values)) == (
        [0.5, 0, 0.5],
        [0.25, 0, 0.75],
    )
    with pytest.raises(ValueError, match="recurrent connection is Delays"):
        plots.delays(layer, "recurrent")
