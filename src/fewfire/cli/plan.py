"""fewfire plan"""

import argparse
import dataclasses
import math
import re
from typing import TYPE_CHECKING, Any

from fewfire.cli import _runs

if TYPE_CHECKING:
    from fewfire.checkpoint import Schedule

CHIPS = ("ipu",)  # The names of `forecasting.CHIPS`, which `--help` must list without importing torch.
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}


def register(commands: Any) -> None:
    about = "predict the memory and time of a training step under each checkpoint schedule"
    parser = _runs.add_command(commands, "plan", _plan, about)
    parser.add_argument(
        "recipe",
        metavar="RECIPE",
        nargs="?",
        default="digits",
        help="a TOML file or a name (default: digits)",
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, default=10_000, help="the length of a sequence (default: 10000)"
    )
    parser.add_argument("--memory", metavar="SIZE", help="a budget such as 128MB (default: the recipe's)")
    parser.add_argument("--data", metavar="DIR", help="measure on this data set (default: on random input)")
    _runs.add_set(parser)
    device = parser.add_argument_group("a described device, whose local memory is --memory")
    device.add_argument("--chip", choices=CHIPS, help="start from a built-in description")
    device.add_argument("--latency", metavar="TIME", help="the latency of remote memory, such as 20us")
    device.add_argument("--bandwidth", metavar="RATE", help="the bandwidth to it, such as 10GB/s")
    device.add_argument("--remote-memory", metavar="SIZE", help="its capacity (default: no limit)")
    device.add_argument(
        "--overlap", action=argparse.BooleanOptionalAction, help="whether it computes during a transfer"
    )
    device.add_argument(
        "--speed", metavar="X", type=float, help="its speed, as a multiple of this machine's (default: 1)"
    )


def _plan(arguments: argparse.Namespace) -> None:
    from fewfire.checkpoint import forecasting, format_size, parse_size
    from fewfire.training import ASSUMED_ACTIVITY, Recipe, forecast, outline, widest

    recipe = Recipe.read(arguments.recipe).replace(_runs.changes(arguments, path=arguments.data))
    device = _device(arguments)
    memory = recipe.train.memory or None if arguments.memory is None else arguments.memory
    budget = device.memory if device else None if memory is None else parse_size(memory, "--memory")
    planner, rows, chosen = forecast(recipe, arguments.steps, budget, device)

    dense = recipe.data.frame and recipe.data.encoding == "dense"
    source = recipe.path or ("random input" if dense else f"random input at {ASSUMED_ACTIVITY:.0%} activity")
    _runs.say(f"{outline(recipe)}, batch {recipe.train.batch_size}, {arguments.steps:,} steps")
    costs, remote = planner.costs, planner.remote
    _runs.say(
        f"on {source}, a step holds {format_size(costs.step + costs.entry * costs.entries)} "
        f"and a snapshot {format_size(costs.snapshot)}"
    )
    link = f"{remote.latency * 1e6:,.0f}us and {format_size(remote.bandwidth)}/s to remote memory"
    if device:
        _runs.say(f"a model's figures, not measurements: {device.speed:g}x this machine's speed, {link}")
        _runs.say("memory includes the weights and the optimizer's state")
    else:
        _runs.say(f"predicted for this machine, with {link}")
    _runs.say("")
    _table(rows, budget, widest(recipe))
    if budget:
        _runs.say("")
        _runs.say(
            f"longest and widest: the steps, or the widest layer, that fit {format_size(budget)} "
            f"in up to {forecasting.TOLERATED_SLOWDOWN:g}x the plain time"
        )
        least = min(row.plan.memory for row in rows if row.plan)
        if chosen is None:
            _runs.say(f"nothing fits; the least budget is {format_size(least)}")
        else:
            name = f"{chosen.schedule.name}, {_sizes(chosen.schedule)}" if chosen.schedule else "none"
            _runs.say(f"chosen: {name} ({format_size(chosen.memory)})")


def _table(rows: list[Any], budget: int | None, width: int) -> None:
    from fewfire.checkpoint import forecasting, format_size

    lines = [
        ["schedule", "sizes", "memory", "time", "ratio", *(["fits", "longest", "widest"] if budget else [])]
    ]
    for row in rows:
        line = [row.kind, "remote memory is too small", "-", "-", "-"]
        if row.plan:
            times = (
                f"{row.seconds:,.{3 if row.seconds < 1 else 1}f}s",
                f"{row.seconds / rows[0].seconds:.2f}x",
            )
            line[1:] = _sizes(row.plan.schedule), format_size(row.plan.memory), *times
        if budget:
            line.append("yes" if row.fits else "no")
            line.append(_limit(row.longest, row.longest >= forecasting.MOST_STEPS))
            line.append(_limit(int(row.widest * width), row.widest >= forecasting.MOST_WIDENING))
        lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(n) if k < 2 else cell.rjust(n)
            for k, (cell, n) in enumerate(zip(line, widths, strict=True))
        )
        _runs.say("  ".join(cells))


def _limit(count: int, open_ended: bool) -> str:
    """Three digits, rounded down."""
    unit = 10 ** max(len(str(count)) - 3, 0)
    return f"{'>' * open_ended}{count // unit * unit:,}" if count else "-"


def _sizes(schedule: "Schedule | None") -> str:
    sizes = {} if schedule is None else vars(schedule)
    return ", ".join(f"{name} {value:,}" for name, value in sizes.items() if name != "store")


def _device(arguments: argparse.Namespace) -> Any:
    """The `forecasting.Device` that the options describe, or None."""
    from fewfire.checkpoint import RemoteMemory, forecasting, parse_size

    remote: dict[str, Any] = {}
    if arguments.latency is not None:
        remote["latency"] = _seconds(arguments.latency)
    if arguments.bandwidth is not None:
        if re.search(r"[a-z]b(it)?(/s|ps)\s*$", arguments.bandwidth, re.I) and "B" not in arguments.bandwidth:
            raise ValueError(f"expected --bandwidth in bytes, such as 10GB/s, got {arguments.bandwidth!r}")
        remote["bandwidth"] = parse_size(
            arguments.bandwidth.removesuffix("/s"), "--bandwidth, for one second,"
        )
    if arguments.remote_memory is not None:
        remote["capacity"] = parse_size(arguments.remote_memory, "--remote-memory")
    if arguments.overlap is not None:
        remote["overlaps"] = arguments.overlap
    if not remote and arguments.chip is None and arguments.speed is None:
        return None
    if arguments.chip is None and not (arguments.memory and {"latency", "bandwidth"} <= remote.keys()):
        raise ValueError("a described device needs --memory, --latency and --bandwidth, or --chip")
    if arguments.speed is not None and not 0 < arguments.speed < math.inf:
        raise ValueError(f"expected --speed to be a positive number, got {arguments.speed}")
    base = forecasting.CHIPS.get(arguments.chip) or forecasting.Device(0, RemoteMemory())
    memory = base.memory if arguments.memory is None else parse_size(arguments.memory, "--memory")
    link = dataclasses.replace(base.remote, **remote)
    return forecasting.Device(memory, link, arguments.speed or base.speed)


def _seconds(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,12}\.?[0-9]*|\.[0-9]+)\s*(\w+)\s*", text)
    if not match or match[2] not in _SECONDS:
        raise ValueError(f"expected --latency with a unit, such as 20us or 1.5ms, got {text!r}")
    return float(match[1]) * _SECONDS[match[2]]
