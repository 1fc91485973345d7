"""The [task] section of a recipe, which is a task of `fewfire.tasks` and that task's keys."""

from collections.abc import Mapping
from typing import Any

from fewfire import _schema, tasks
from fewfire.data import Settings
from fewfire.tasks import Task

DEFAULT = tasks.Classify()


def keys() -> tuple[str, ...]:
    """Those that any built-in task has."""
    return (
        "kind",
        *dict.fromkeys(field.name for task in tasks.KINDS.values() for field in _schema.keys(task)),
    )


def from_values(values: Mapping[str, Any], own: Task | None = None) -> Task:
    """`own` is the one task, besides those built in, that the section may name."""
    given = dict(values)
    kind = given.pop("kind", DEFAULT.kind)
    if own is not None and own.kind == kind:
        task = own
    elif isinstance(kind, str) and kind in tasks.KINDS:
        task = tasks.KINDS[kind]()
    else:
        hint = _schema.suggest(kind, tasks.KINDS)
        if not hint.endswith("?"):
            hint += ", and a task of your own is passed to train and load_run as task="
        raise ValueError(f"unknown task.kind {kind!r}; {hint}")
    known = _schema.meanings(task, "")
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"the task {kind!r} has no key {unknown[0]!r}; {_schema.suggest(unknown[0], known)}")
    return task.replace(**given)


def check_keep(task: Task, keep: str) -> None:
    choices = ["loss", *(figure.name for figure in task.figures)]
    if keep not in choices:
        raise ValueError(
            f"unknown train.keep {keep!r} for the task {task.kind!r}; {_schema.suggest(keep, choices)}"
        )


def to_values(task: Task) -> dict[str, Any]:
    return {"kind": task.kind, **_schema.values(task, "")}


def comments(task: Task) -> dict[str, str]:
    return {"kind": ", ".join(tasks.KINDS), **_schema.meanings(task, "")}


def carried_over(old: Task, new: Task) -> dict[str, Any]:
    """The section for `new` in the place of `old`, whose keys stay where `new` has them at their default."""
    before, defaults = to_values(old), {field.name: field.default for field in _schema.keys(new)}
    kept = {
        name: before[name] for name in defaults if name in before and getattr(new, name) == defaults[name]
    }
    return to_values(new) | kept


def setup_of(data: Settings) -> tasks.Setup:
    names = data.targets if data.target_type == "numbers" else data.classes
    return tasks.Setup(names, data.per_step, data.target_mean, data.target_deviation)
