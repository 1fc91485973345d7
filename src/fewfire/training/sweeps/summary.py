"""What the runs of a sweep show together. Test figures are reported, and never rank anything."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fewfire.tasks import Figure
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.sweeps.grid import Trial, spelt

_LOSS = Figure("loss", "loss", "{:.4g}", higher=False)


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # The sample's standard deviation; None for a single run.

    def show(self, figure: Figure) -> str:
        return figure.show(self.mean) + (
            "" if self.deviation is None else f" +- {figure.show(self.deviation)}"
        )


class Row(NamedTuple):
    """One setting of the grid, over its seeds and folds."""

    setting: dict[str, Any]
    runs: list[str]  # The folders of those that finished.
    failed: int
    validation: Spread | None
    test: Spread | None
    operations: Spread | None  # Done in the forward pass, for one step of one sample.
    sparsity: Spread | None
    parameters: int | None
    seconds: Spread | None


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns.

    Attributes:
        folder: Where its runs and its summary are.
        figure: The `fewfire.tasks.Figure` that ranks the settings.
        rows: A row for each setting, with the best on validation data first. Each has the `setting`, its
            `runs`, and the mean and deviation of its `validation` and `test` figures.
        failed: The error of each run that failed, by its folder.

    Example:
        >>> result = ff.training.sweep("digits", {"beta": [0.8, 0.9]}, "sweeps/beta", changes={"epochs": 2})
        >>> best = result.rows[0].setting
        >>> header, *rows = result.table()
    """

    folder: Path
    figure: Figure  # What `validation` and `test` measure.
    rows: list[Row]
    failed: dict[str, str]  # The error of each run that failed, by its folder.

    def table(self) -> list[list[str]]:
        """Gives the ranking as text.

        Returns:
            The cells of the header, and then those of each row.
        """
        keys, title = list(self.rows[0].setting), self.figure.title
        lines = [
            [*keys, "runs", f"validation {title}", f"test {title}", "operations", "skipped", "parameters"]
        ]
        for row in self.rows:
            lines.append(
                [
                    *map(spelt, row.setting.values()),
                    f"{len(row.runs)}" + f" of {len(row.runs) + row.failed}" * bool(row.failed),
                    *(each.show(self.figure) if each else "-" for each in (row.validation, row.test)),
                    f"{row.operations.mean:,.0f}" if row.operations else "-",
                    f"{row.sparsity.mean:.0%}" if row.sparsity else "-",
                    f"{row.parameters:,}" if row.parameters else "-",
                ]
            )
        return lines


def figure_of(recipe: Recipe) -> Figure:
    """The figure that chooses a run's epoch, unless that is the loss and the task has one of its own."""
    kept = [figure for figure in recipe.task.figures if figure.name == recipe.train.keep]
    return (*kept, *recipe.task.figures, _LOSS)[0]


def operations(metrics: Mapping[str, Any]) -> float:
    counts = ((layer["forward"], layer["steps"]) for layer in metrics["layers"].values())
    return sum((way["accumulates"] + way["multiply_accumulates"]) / max(steps, 1) for way, steps in counts)


def ranked(trials: Sequence[Trial], finished: Mapping[str, Mapping[str, Any]], figure: Figure) -> list[Row]:
    """`finished` has the metrics of each run that has them.

    A setting with a failed run comes after all complete ones, since the runs that are left flatter it.
    """
    by_setting: dict[str, list[Trial]] = {}
    for trial in trials:
        by_setting.setdefault(spelt(trial.setting), []).append(trial)
    rows, losses = [], []
    for own in by_setting.values():
        names = [trial.name for trial in own if trial.name in finished]
        runs = [finished[name] for name in names]
        rows.append(
            Row(
                own[0].setting,
                names,
                len(own) - len(names),
                _spread([run.get(f"validation_{figure.name}") for run in runs]),
                _spread([run.get(f"test_{figure.name}") for run in runs]),
                _spread(list(map(operations, runs))),
                _spread([run["sparsity"] for run in runs]),
                runs[0]["parameters"] if runs else None,
                _spread([run["training_seconds"] for run in runs]),
            )
        )
        losses.append(_spread([run["validation_loss"] for run in runs]))

    def rank(index: int) -> tuple[bool, bool, float, float]:
        row, loss = rows[index], losses[index]
        merit = row.validation.mean * (1 if figure.higher else -1) if row.validation else 0.0
        return row.validation is None, row.failed > 0, -merit, loss.mean if loss else 0.0

    return [rows[index] for index in sorted(range(len(rows)), key=rank)]


def _spread(values: Sequence[float | None]) -> Spread | None:
    if not (known := [value for value in values if value is not None]):
        return None
    return Spread(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)
