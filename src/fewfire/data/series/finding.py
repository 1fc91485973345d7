"""Works out, from a look at the first recording, which columns are signals and where the targets are."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fewfire._schema import suggest
from fewfire.data._files import naming
from fewfire.data._settings import Settings
from fewfire.data.formats.clock import clocks_and_counters
from fewfire.data.formats.columns import Columns
from fewfire.data.formats.intervals import LABEL_NAMES, read_intervals
from fewfire.data.formats.series_files import read_series
from fewfire.data.formats.tables import key_of
from fewfire.data.formats.units import is_number
from fewfire.data.series import listing
from fewfire.data.sources import own
from fewfire.data.sources.groups import is_person
from fewfire.data.sources.items import Item, without

NO_CLOCK = "none"
_ROWS_ASKED = 200  # Of a list, to tell a column of numbers with a few holes from one of text.
_NUMBER_NAMES = ("target", "targets", "output", "label")
_CLASS_NAMES = (*LABEL_NAMES.split(), "labels", "activityid", "classid", "target")
TARGET_NAMES = frozenset({*_NUMBER_NAMES, *_CLASS_NAMES}) - {"event"}


def find(path: Path, settings: Settings) -> tuple[list[Item], Settings]:
    """The recordings at `path`, and `settings` with the columns and the targets' place filled in."""
    suffixes = listing.suffixes_of(settings)
    items, pair = listing.list_recordings(path, settings, suffixes)
    kept = without(items, settings.exclude)[0] or items
    table = first_table(kept, settings)
    where = settings.targets_from or _place(kept, table, settings)
    settings = dataclasses.replace(
        settings, targets_from=where, pair=pair if where in ("file", "intervals") else ()
    )
    if where in ("file", "intervals"):
        listing.check_paired(kept, pair)
    targets = _targets(kept, table, settings)
    if settings.target_type != "numbers" and len(targets) > 1:
        raise ValueError(f"expected one column of classes in targets, got {list(targets)}")
    settings = dataclasses.replace(settings, targets=targets)
    if where == "list" and settings.target_type != "numbers":
        items = _labelled(items, settings) if items[0].listed else own.own_items(path, suffixes)
    else:
        items = [item._replace(label="") for item in items]
    if table is None:
        return items, settings
    with naming(kept[0].path):
        return items, _with_signals(table, settings)


def of_public_data(settings: Settings) -> Settings:
    """A public data set gives each recording a class, which can also be that of its windows or steps."""
    if settings.target_type == "numbers" or settings.targets or settings.pair:
        kind = settings.kind
        raise ValueError(
            f'the source {settings.source!r} has only classes; for other targets set source = "{kind}"'
        )
    return dataclasses.replace(settings, targets_from="list")


def first_table(items: list[Item], settings: Settings) -> Columns | None:
    if not settings.is_series:
        return None
    with naming(items[0].path):
        return read_series(items[0].path, settings.columns)


def listed_cell(item: Item, name: str) -> str:
    found = next((cell for column, cell in item.columns.items() if key_of(column) == key_of(name)), None)
    if found is None:
        raise ValueError(f"the list has no column {name!r} in {item.listed}; {suggest(name, item.columns)}")
    return found


def _named(table: Columns | None, names: tuple[str, ...]) -> tuple[str, ...]:
    found = (each for name in names for each in (table.names if table else ()) if key_of(each) == name)
    return tuple(itertools.islice(found, 1))


def _place(items: list[Item], table: Columns | None, settings: Settings) -> str:
    first = items[0]
    if first.intervals:
        return "intervals"
    if settings.pair or any(item.second for item in items):
        seconds = [item.second for item in items if item.second]
        if not seconds:
            return "file"
        with naming(second := max(seconds[:20], key=lambda path: path.stat().st_size)):
            return "intervals" if read_intervals(second, next(iter(settings.targets), "")) else "file"
    if settings.targets:
        is_listed = key_of(settings.targets[0]) in map(key_of, first.columns)
        return "list" if is_listed or table is None else "columns"
    own_column = _named(table, _NUMBER_NAMES if settings.target_type == "numbers" else _CLASS_NAMES)
    # A class that a list gives wins, unless each step is to have its own.
    is_given = first.label and settings.target_type != "step-classes"
    return "columns" if own_column and not is_given else "list"


def _targets(items: list[Item], table: Columns | None, settings: Settings) -> tuple[str, ...]:
    first, given, wants_numbers = items[0], settings.targets, settings.target_type == "numbers"
    if settings.targets_from == "intervals":
        if wants_numbers:
            raise ValueError(
                'the targets are labelled intervals, and not numbers; set task.kind = "label-steps"'
            )
        return given
    if settings.targets_from == "file":
        assert first.second is not None
        with naming(first.second):
            second = read_series(first.second)
            clocks, usual = clocks_and_counters(second)[:2], _named(second, _CLASS_NAMES)
            rest = [name for k, name in enumerate(second.names) if k not in clocks]
            if wants_numbers:  # Text is a remark, unless it is the labels and so the task is another.
                numeric = [name for name in rest if name in usual or second.is_numeric(second.index(name))]
                rest, usual = numeric or rest, ()
            return second.expanded(given) or usual or tuple(rest or second.names[-1:])
    if settings.targets_from == "columns":
        if table is None:
            raise ValueError(
                'targets_from = "columns" is for the source "series"; use a second file or the list'
            )
        with naming(first.path):
            found = table.expanded(given) or _named(table, _NUMBER_NAMES if wants_numbers else _CLASS_NAMES)
    else:
        found = given or (listed_numbers(items, settings) if wants_numbers else ())
        if found and not first.listed:
            raise ValueError(
                f"found no targets {list(found)} for {first.path}: expected a list of recordings with those "
                "columns, or a second file for each recording, named by the setting pair"
            )
    if not found and (wants_numbers or settings.targets_from == "columns"):
        choices = [*(table.names if table else ()), *first.columns]
        raise ValueError(
            f"found nothing to predict for {first.path}; name some of the columns {choices[:30]}, as in "
            'targets = ["NAME"], or name a second file for each recording with data.pair'
        )
    return found


def listed_numbers(items: list[Item], settings: Settings) -> tuple[str, ...]:
    """The list's column of targets by its usual name, or else its one column of numbers."""
    asked = [item.columns for item in items[:_ROWS_ASKED]]
    numeric = [
        name for name in asked[0] if 2 * sum(is_number(row.get(name, "")) for row in asked) >= len(asked)
    ]
    usual = [name for name in numeric if key_of(name) in _NUMBER_NAMES]
    rest = [
        name for name in numeric if not is_person(name) and key_of(name) not in ("id", key_of(settings.group))
    ]
    return tuple(usual[:1] or (rest if len(rest) == 1 else ()))


def _labelled(items: list[Item], settings: Settings) -> list[Item]:
    if settings.targets:
        items = [
            item._replace(label=" ".join(listed_cell(item, settings.targets[0]).split())) for item in items
        ]
    if unlabelled := next((item for item in items if not item.label), None):
        raise ValueError(
            f'{unlabelled.listed} has no label; expected a column "label", or its name in data.targets'
        )
    return items


def _with_signals(table: Columns, settings: Settings) -> Settings:
    signals, is_own = table.expanded(settings.signals), settings.targets_from == "columns"
    taken = {*signals, *(settings.targets if is_own else ())}
    if is_own and (both := set(signals) & set(settings.targets)):
        raise ValueError(
            f"{min(both)!r} is in both signals and targets, so the model would be told the answer"
        )
    clocks = [table.names[k] for k in clocks_and_counters(table) if table.names[k] not in taken]
    clock = settings.time_column or next(filter(None, clocks), NO_CLOCK)
    if not signals:
        apart = {key_of(name) for name in (*clocks, clock, settings.group or clock)} | set(_CLASS_NAMES)
        rest = [k for k, name in enumerate(table.names) if name not in taken and key_of(name) not in apart]
        signals = tuple(table.names[k] for k in rest if table.is_numeric(k) and not is_person(table.names[k]))
        if words := [
            table.names[k] for k in rest if not table.is_numeric(k) and not is_person(table.names[k])
        ]:
            warnings.warn(f"the columns {words} hold text, so they are not signals", stacklevel=2)
    if not signals:
        raise ValueError(f"has no column of numbers to learn from among {table.names[:30]}; see data.signals")
    return dataclasses.replace(settings, signals=signals, time_column=clock)


def by_group(items: list[Item], settings: Settings) -> Iterator[Item]:
    """Where the group is a column of the tables themselves, each of its runs of rows is a recording."""
    is_listed = key_of(settings.group) in map(key_of, items[0].columns)
    first = (
        first_table(items, settings)
        if settings.group and "(" not in settings.group and not is_listed
        else None
    )
    if first is None or first.find(settings.group) is None:
        yield from items
        return
    for item in items:
        with naming(item.path):
            table = read_series(item.path, settings.columns)
            names = np.array(table.texts(table.index(settings.group)), object)
        if len(unnamed := np.flatnonzero((names == "") & ~table.blank())):
            raise ValueError(f"{item.path}: {table.place(unnamed[0])} has no value for {settings.group!r}")
        named = np.flatnonzero(names != "")
        starts = named[np.flatnonzero(np.append(True, names[named][1:] != names[named][:-1]))].tolist()
        for start, stop in itertools.pairwise([*starts, len(names)]):
            name = f"{item.name}, from {table.place(start)}" if len(starts) > 1 else item.name
            yield item._replace(
                name=name, columns={**item.columns, settings.group: names[start]}, rows=(start, stop)
            )
