"""`fewfire hardware`: export the training accelerator, or see what it would do for a trained run."""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewfire._words import counted
from fewfire.cli import _runs

if TYPE_CHECKING:
    from fewfire.hardware import Replay

_TIMING = {"lanes": "processing elements", "prefetch": "reads that may be under way"}
_CAPACITIES = {
    "rows": "the most rows of W",
    "columns": "the most columns of W",
    "entries": "list entries kept on chip",
    "gradient_words": "words of G kept on chip",
}
_ERRORS = {
    "product_error": "from float deltas and G",
    "step_error": "whole step, same lists",
    "free_error": "whole step, its own lists",
}


def register(commands: Any) -> None:
    about = "export the Delta RNN training accelerator, or replay a run on it"
    parser = commands.add_parser("hardware", help=about, description=about)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    export = actions.add_parser("export", help="write the core as Verilog")
    export.add_argument(
        "--out", type=Path, metavar="FILE", help="the file to write (default: standard output)"
    )
    _add_sizes(export, _TIMING | _CAPACITIES)
    export.set_defaults(run=_export)

    replay = actions.add_parser("replay", help="count a run's cycles, memory words and fixed-point error")
    replay.add_argument("folder", metavar="RUN", help="the folder of a trained Delta RNN")
    replay.add_argument("--data", metavar="DIR", help="where the data set is (default: where it was)")
    replay.add_argument(
        "--split",
        choices=("train", "validation", "test"),
        default="train",
        help="the data to replay (default: train)",
    )
    replay.add_argument(
        "--samples", type=int, default=256, metavar="N", help="how many samples to draw (default: 256)"
    )
    replay.add_argument(
        "--batch-size", type=int, metavar="N", help="samples in one update (default: the run's)"
    )
    replay.add_argument("--latency", type=int, metavar="CYCLES", help="the memory's latency (default: 40)")
    replay.add_argument(
        "--stall", type=float, metavar="P", help="the chance that the memory refuses a request"
    )
    _add_sizes(replay, _TIMING)
    replay.add_argument("--simulate", action="store_true", help="also run the Verilog, in Verilator")
    replay.add_argument("--json", action="store_true", help="print one JSON object")
    replay.set_defaults(run=_replay, device="cpu", backend="reference")


def _add_sizes(parser: argparse.ArgumentParser, sizes: dict[str, str]) -> None:
    for name, meaning in sizes.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, metavar="N", help=meaning)


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _export(arguments: argparse.Namespace) -> None:
    from fewfire import hardware

    config = hardware.Config(**_given(arguments, *_TIMING, *_CAPACITIES))
    text = hardware.to_verilog(config)
    if arguments.out is None:
        print(text, end="")
    else:
        arguments.out.write_text(text)
        print(f"wrote {arguments.out}: module fewfire_core, {config}")


def _replay(arguments: argparse.Namespace) -> None:
    from fewfire import hardware

    for name, count in _given(arguments, "samples", "batch_size").items():
        if count < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1, got {count}")
    config = hardware.Config(**_given(arguments, *_TIMING))
    memory = hardware.Memory(**_given(arguments, "latency", "stall"))
    figures = {"lanes": config.lanes, "prefetch": config.prefetch, **dataclasses.asdict(memory)}
    figures |= _add_up(_batches(arguments, config, memory))
    if arguments.json:
        print(json.dumps(figures))
    else:
        print("\n".join(_describe(figures)))


def _batches(arguments: argparse.Namespace, config: Any, memory: Any) -> Iterator[tuple[int, "Replay"]]:
    import torch

    from fewfire import backend, hardware

    run = _runs.load(arguments)
    samples, settings = run.samples(arguments.split, arguments.data), run.recipe.train
    if len(samples) == 0:
        raise ValueError(f"the run has no {arguments.split} samples; choose another --split")
    chosen = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))[: arguments.samples]
    simulator: Any = "verilator" if arguments.simulate else None
    for indices in chosen.split(arguments.batch_size or settings.batch_size):
        batch = samples.batch(indices)

        def loss(batch: Any = batch) -> torch.Tensor:
            outputs, _ = run.model(batch.x, lengths=batch.lengths)
            return run.recipe.task_for(training=True).score(outputs, batch.labels).mean

        with backend("reference"):  # The replay has its own loop, so a compiled one would go unused.
            result = hardware.replay(run.model, loss, config, memory, simulator=simulator)
        yield len(indices), result


def _add_up(batches: Iterator[tuple[int, "Replay"]]) -> dict[str, Any]:
    """Counts are totals over all samples; errors have an item for each batch."""
    from fewfire.hardware import Cost

    costs: dict[str, Cost] = {}
    counts = dict.fromkeys(("samples", "gate_cycles", "update_cycles", "saturated_batches"), 0)
    errors: dict[str, list[float]] = {name: [] for name in _ERRORS}
    for samples, one in batches:
        names = ("sparse", "dense", "simulated_sparse", "simulated_dense")
        for name, cost in zip(names, (one.sparse, one.dense, *(one.simulated or ())), strict=False):
            costs[name] = costs.get(name, Cost()) + cost
        for name, count in zip(
            counts, (samples, one.gate_cycles, one.update_cycles, one.saturated), strict=True
        ):
            counts[name] += count
        for name, values in errors.items():
            values.append(getattr(one, name))
    totals = {
        name: dataclasses.asdict(c) | {"cycles": c.cycles, "words": c.words} for name, c in costs.items()
    }
    return counts | totals | errors


def _describe(figures: dict[str, Any]) -> Iterator[str]:
    samples, sparse, dense = figures["samples"], figures["sparse"], figures["dense"]

    def row(label: str, few: int, all_: int) -> str:
        ratio = f"{all_ / few:.2f}x" if few else ""
        return f"{label:28}{few / samples:12,.0f}{all_ / samples:12,.0f}{ratio:>9}"

    yield (
        f"{counted(samples, 'sample')}, {1 - sparse['words_read'] / dense['words_read']:.1%} sparse; "
        f"{figures['lanes']} lanes, {figures['latency']} cycles of latency, {figures['stall']:.0%} stalls"
    )
    yield f"{'for each sample':28}{'sparse':>12}{'dense':>12}{'ratio':>9}"
    for name in ("cycles", "forward", "backward", "weight_gradient", "words", "words_read", "words_written"):
        label = name if name in ("cycles", "words") else "  " + name.removeprefix("words_").replace("_", " ")
        yield row(label, sparse[name], dense[name])
    if "simulated_sparse" in figures:
        yield row(
            "simulated cycles, bit-exact", *(figures[f"simulated_{k}"]["cycles"] for k in ("sparse", "dense"))
        )

    rest = figures["gate_cycles"] + figures["update_cycles"]
    whole = sparse["cycles"] + rest
    yield row("whole step, estimated", whole, dense["cycles"] + rest)
    for label, name in (("gate arithmetic", "gate_cycles"), ("weight update", "update_cycles")):
        yield f"  {label:26}{figures[name] / samples:12,.0f}   {figures[name] / whole:.1%} of the sparse step"

    yield f"{'error of the weight gradient':28}{'median':>12}{'worst':>12}"
    for name, label in _ERRORS.items():
        yield f"  {label:26}{statistics.median(figures[name]):12.1e}{max(figures[name]):12.1e}"
    if figures["saturated_batches"]:
        yield f"results saturated in {figures['saturated_batches']} of {len(figures['step_error'])} batches"
