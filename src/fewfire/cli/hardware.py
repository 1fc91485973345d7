"""`fewfire hardware`: export the training accelerator, or see what it would do for a trained run."""

import argparse
from pathlib import Path
from typing import Any

_TIMING = {"lanes": "processing elements", "prefetch": "reads that may be under way"}
_CAPACITIES = {
    "rows": "the most rows of W",
    "columns": "the most columns of W",
    "entries": "list entries kept on chip",
    "gradient_words": "words of G kept on chip",
}


def register(commands: Any) -> None:
    parser = commands.add_parser("hardware", help="the Delta RNN training accelerator")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    export = actions.add_parser("export", help="write the core as Verilog")
    export.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    _add_sizes(export, _TIMING | _CAPACITIES)
    export.set_defaults(run=_export)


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
