"""Writes a sweep's figures: as data, as a table with a row for each run, and as one page."""

import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from fewfire._atomic import write_atomically
from fewfire._spreadsheet import write_csv
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.report.drawing import fill, image
from fewfire.training.sweeps.grid import Trial, spelt
from fewfire.training.sweeps.summary import Spread, Sweep, operations

VERSION = 1
RESULTS, RUNS, PAGE = "sweep.json", "runs.csv", "sweep.html"
_MOST_NUMBERED = 30  # More points than these would hide one another's numbers.


def write(
    result: Sweep, recipe: Recipe, trials: Sequence[Trial], finished: Mapping[str, Mapping[str, Any]]
) -> None:
    rows = [
        {k: v._asdict() if isinstance(v, Spread) else v for k, v in row._asdict().items()}
        for row in result.rows
    ]
    values = {"version": VERSION, "figure": result.figure.name, "settings": rows, "failed": result.failed}
    write_atomically(result.folder / RESULTS, json.dumps(values, indent=2) + "\n")
    write_atomically(result.folder / RUNS, _runs_table(result, trials, finished))
    has_points = any(row.validation for row in result.rows)
    page = fill(
        "sweep.html",
        name=result.folder.absolute().name,
        sweep=result,
        recipe=recipe,
        runs=len(trials),
        plot=has_points and image((7, 4), _against_operations, result),
    )
    write_atomically(result.folder / PAGE, page)


def _runs_table(result: Sweep, trials: Sequence[Trial], finished: Mapping[str, Mapping[str, Any]]) -> str:
    every = (name for metrics in finished.values() for name in metrics)
    figures = [
        n for n in dict.fromkeys(every) if n.startswith(("validation_", "test_")) and n != "test_interval"
    ]
    figures += ["sparsity", "parameters", "best_epoch", "training_seconds"]
    rows: list[list[Any]] = [["run", *trials[0].setting, "seed", "fold", *figures, "operations", "error"]]
    for trial in trials:
        metrics = finished.get(trial.name, {})
        setting = [v if type(v) in (int, float) else spelt(v) for v in trial.setting.values()]
        measured = [*map(metrics.get, figures), operations(metrics) if metrics else None]
        rows.append([trial.name, *setting, trial.seed, trial.fold, *measured, result.failed.get(trial.name)])
    write_csv(text := io.StringIO(), rows)
    return "\ufeff" + text.getvalue()  # Without the byte order mark, Excel does not read it as UTF-8.


def _against_operations(result: Sweep, *, ax: Any) -> None:
    """Each point has its rank beside it. A line joins those that no cheaper setting beats."""
    figure, sign = result.figure, 1 if result.figure.higher else -1
    points = [
        (row.operations.mean, row.validation, rank)
        for rank, row in enumerate(result.rows, 1)
        if row.validation and row.operations
    ]
    front: list[tuple[float, float]] = []
    for cost, (mean, deviation), rank in sorted(points, key=lambda point: (point[0], point[2])):
        ax.errorbar(cost, mean, deviation, fmt="o", color="#1f63b5", capsize=3)
        if rank <= _MOST_NUMBERED:
            ax.annotate(str(rank), (cost, mean), xytext=(6, 3), textcoords="offset points")
        if not front or sign * mean > sign * front[-1][1]:
            front.append((cost, mean))
    ax.step(*zip(*front, strict=True), where="post", color="#c3c9d1", zorder=0)
    costs = [cost for cost, _, _ in points]
    ax.set_xscale("log" if 0 < 10 * min(costs) < max(costs) else "linear")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter(lambda value, _: figure.show(value))
    ax.set(xlabel="forward operations done for one step of one sample", ylabel=f"validation {figure.title}")
