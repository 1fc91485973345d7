"""The page of commands, from the parser."""

import argparse
from collections.abc import Iterator

from docs.tools.markdown import listing, page, sentence, table
from fewfire.cli import _parser

_EVERYWHERE = "help", "imports"  # Every command has these options, so only the introduction gives them.
_INTRODUCTION = """\
`fewfire` and `python -m fewfire` are the same program, and `fewfire --version` prints its version. Every
command takes `--help`, and `--import MODULE_OR_FILE` to run [code of your own](extending.md) first.

Bad input gives one line that names the cause, and the exit status 1. With `FEWFIRE_TRACEBACK=1` in the
environment it gives a traceback instead."""


def commands() -> str:
    found = list(_commands_of(_parser()))
    rows = [
        (f"[`{parser.prog}`](#{parser.prog.replace(' ', '-')})", sentence(about)) for parser, about in found
    ]
    sections = [block for parser, about in found for block in _section(parser, about)]
    return page(
        "Commands", "the parser's help texts", _INTRODUCTION, table(("Command", "Job"), rows), *sections
    )


def _commands_of(parser: argparse.ArgumentParser) -> Iterator[tuple[argparse.ArgumentParser, str]]:
    """Each command that runs, with its line of help. Argparse has no public way to walk its parsers."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for choice in action._choices_actions:
                command = action.choices[choice.dest]
                yield from list(_commands_of(command)) or [(command, choice.help)]


def _section(parser: argparse.ArgumentParser, about: str) -> Iterator[str]:
    shown = [
        each for each in parser._actions if each.dest not in _EVERYWHERE and each.help != argparse.SUPPRESS
    ]
    needed = [_spelt(action) for action in shown if action.required or not action.option_strings]
    yield f"## {parser.prog}"
    yield sentence(parser.description or about)
    yield f"```text\n{' '.join([parser.prog, *needed, '[options]'])}\n```"
    plain = [*parser._positionals._group_actions, *parser._optionals._group_actions]
    yield _table([action for action in plain if action in shown])
    for group in parser._action_groups[2:]:
        yield f"{sentence(group.title).removesuffix('.')}:"
        yield _table(group._group_actions)
    for group in parser._mutually_exclusive_groups:
        names = [f"`{action.option_strings[0]}`" for action in group._group_actions]
        yield f"Give at most one of {listing(names)}."


def _table(actions: list[argparse.Action]) -> str:
    rows = [(f"`{_spelt(action)}`", sentence((action.help or "") % vars(action))) for action in actions]
    return table(("Argument", "Meaning"), rows) if rows else ""


def _spelt(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ", ".join(action.option_strings)
    value = action.metavar or ("|".join(map(str, action.choices)) if action.choices else action.dest.upper())
    value = {"?": "[{}]", "+": "{}...", "*": "[{}...]"}.get(action.nargs, "{}").format(value)
    return " ".join([*action.option_strings[-1:], value])
