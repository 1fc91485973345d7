"""What an export needs of a run beyond its model: the data to check it on, and the keys of its recipe."""

import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fewfire import data, deploy, interop
from fewfire.training.recipes.recipe import PathLike, Recipe
from fewfire.training.runs.evaluation import Evaluation
from fewfire.training.runs.run import Run

_NIR_CELLS = ("lif", "cuba-lif")


class Checked(NamedTuple):
    trained: Evaluation
    exported: Evaluation
    operations: float  # The multiply-adds of a mean step.


def check_export(run: Run, bits: int, path: PathLike | None = None) -> Checked | None:
    """Tests the model, and the weights as an export has them. None if no test data is at hand."""
    if not (path or data.is_at_hand(run.recipe.data.source, run.recipe.path or None)):
        return None
    if not len(samples := run.samples("test", path)):
        return None
    stepped = deploy.Stepped(run.model, bits)
    # A stream keeps no steps for a backward pass, so there is nothing for a budget to plan.
    recipe = dataclasses.replace(run.recipe, train=dataclasses.replace(run.recipe.train, memory=""))
    exported = dataclasses.replace(run, recipe=recipe, model=stepped).evaluate(samples)  # type: ignore[arg-type]
    return Checked(run.evaluate(samples), exported, stepped.operations)


def export_nir(run: Run, file: Path, overwrite: bool) -> None:
    """A refusal names the keys of a recipe that NIR could express."""
    deploy.check_free(file.parent, [file.name], overwrite)
    if not run.recipe.data.dt:
        raise ValueError("NIR needs the length of a step, which the run's data did not state; set data.dt")
    try:
        graph = interop.to_nir(run.model, dt=run.recipe.data.dt)
    except ValueError as error:
        if not (changes := list(dict.fromkeys(_changes_for_nir(run.recipe)))):
            raise
        advice = " ".join(f"--set {change}" for change in changes)
        raise ValueError(f"{str(error).partition(';')[0]}. For NIR, train the recipe with {advice}") from None
    import nir

    nir.write(contents := io.BytesIO(), graph)
    deploy.write_files(file.parent, {file.name: contents.getvalue()}, overwrite)


def _changes_for_nir(recipe: Recipe) -> Iterator[str]:
    model, is_map = recipe.model, len(recipe.data.shape) == 3
    for index, table in enumerate(model.tables):
        is_map = is_map and not table.units
        if table.pool and not is_map:  # NIR pools only maps, not rows.
            yield f"model.layers.{index}.pool=0"
        elif table.pool and table.pool.kind == "max":
            yield f"model.layers.{index}.pool.kind=average"
        if not table.has_cell:
            continue
        layer, own = model.of_layer(table), dict(table.own)
        needed = {
            "cell=lif": layer.cell not in _NIR_CELLS,
            "reset=zero": layer.reset != "zero",
            "cap=0": layer.cap,
            "bidirectional=false": layer.bidirectional,
            "delays_per=source": layer.delays and layer.delays_per != "source",
            "recurrent_delays_per=source": layer.recurrent_delays and layer.recurrent_delays_per != "source",
            "alpha=0.99": layer.alpha == 1,
            "beta=0.99": layer.beta == 1 and layer.cell == "cuba-lif",
        }
        for change in (change for change, is_needed in needed.items() if is_needed):
            yield f"model.layers.{index}.{change}" if change.partition("=")[0] in own else f"model.{change}"
    if model.readout_delays and model.delays_per != "source":
        yield "model.delays_per=source"
    if model.has_delays and not recipe.train.round_delays:
        yield "train.round_delays=0.2"
