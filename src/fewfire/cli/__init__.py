"""The command line: argument parsing and printing only.

Each public module here has `register(commands)`, which adds its parsers and sets `run` on them.
Modules import what a command needs inside that command, so that `--help` is quick.
"""

import argparse
import atexit
import errno
import functools
import gc
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fewfire import __version__

# What bad input, a missing file or a missing extra raises. Anything else is a bug and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError, MemoryError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fewfire", description="Train spiking networks and Delta RNNs, paying only for active units."
    )
    parser.add_argument("--version", action="version", version=f"fewfire {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(commands)
    _add_import(parser)
    return parser


def _add_import(parser: argparse.ArgumentParser) -> None:
    """Gives the option to every command, and to each action of a command that has some."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    for command in dict.fromkeys(each for group in groups for each in group.choices.values()):
        _add_import(command)
    if not groups:
        about = "first run this code, which registers your own cells, connections or tasks; can be repeated"
        options: dict[str, Any] = {
            "metavar": "MODULE_OR_FILE",
            "action": "append",
            "default": [],
            "help": about,
        }
        parser.add_argument("--import", dest="imports", **options)


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    if (text := str(message)) not in shown:  # A command may read the same data twice.
        shown.add(text)
        print(f"fewfire: warning: {text}", file=sys.stderr)


def _import_torch_quickly() -> None:
    """Keeps the garbage collector away from torch's many objects, which live as long as the process.

    It would otherwise search them again and again while they are made, and once more as Python exits.
    """
    gc.disable()
    importlib.import_module("torch")
    gc.freeze()
    gc.enable()
    atexit.register(gc.freeze)


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and is_invalid)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        # Output that Windows redirects has a narrow code page, in which a path or a name may not be spelt.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        if argv is None:  # The process is ours, and not that of a program which calls this.
            _import_torch_quickly()
        with warnings.catch_warnings():
            warnings.showwarning = functools.partial(_show_warning, set())
            for target in arguments.imports:
                from fewfire.training import import_code

                import_code(target)
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        print("fewfire: interrupted", file=sys.stderr)
        return 130
    except _USER_ERRORS as error:
        if _is_closed_pipe(error):  # The reader, such as `head`, has seen enough.
            # Python flushes the output again as it exits, which must not fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if os.environ.get("FEWFIRE_TRACEBACK"):
            raise
        print(f"fewfire: error: {error}", file=sys.stderr)
        return 1
