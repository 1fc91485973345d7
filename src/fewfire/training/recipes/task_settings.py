"""The [task] section of a recipe, which is a task of `fewfire.tasks` and that task's keys."""

from collections.abc import Mapping
from typing import Any

from fewfire import _schema, tasks
from fewfire.data import Settings
from fewfire.tasks import Task
from fewfire.training.recipes.registry import Entry, Registry, arguments, keywords_of, listed

DEFAULT = tasks.Classify()


def _entry(task: type[Task]) -> Entry:
    declared = {field.name for field in _schema.keys(task)}
    keywords = keywords_of(task, (), ("kind",))
    return Entry(task, {name: keyword for name, keyword in keywords.items() if name not in declared})


TASKS = Registry("task", {kind: _entry(task) for kind, task in tasks.KINDS.items()})


def register_task(name: str, task: type[Task]) -> None:
    """Lets a recipe name a task, as its `task.kind`.

    Args:
        name: Any but those of the built-in tasks. It becomes the class's `kind`.
        task: A subclass of `fewfire.tasks.Task`. Its keywords become keys of [task], as in `register_cell`.
            It must keep each as an attribute of the same name, as a dataclass does.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Tempered(ff.tasks.Classify):
        ...     temperature: float = 2.0
        ...
        ...     def loss(self, outputs, targets):
        ...         return super().loss(outputs / self.temperature, targets)
        >>> ff.training.register_task("tempered", Tempered)
        >>> ff.training.Recipe.read("digits").replace({"kind": "tempered", "temperature": 4}).task.temperature
        4.0
    """
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise TypeError(f"expected a subclass of fewfire.tasks.Task, got {task!r}")
    if task.kind != name and task.kind in TASKS and TASKS[task.kind].factory is task:
        raise ValueError(f"{task.__name__} is the task {task.kind!r} already; register a subclass of it")
    TASKS.add(name, _entry(task))
    task.kind = name


def _brought(task: Task) -> dict[str, Any]:
    """The values of a registered task's keywords."""
    entry = TASKS.get(task.kind)  # A notebook may have defined the class again since this task was made.
    names = entry.keywords if entry and entry.factory.__qualname__ == type(task).__qualname__ else {}
    if lost := [name for name in names if not hasattr(task, name)]:
        raise ValueError(f"expected the task {task.kind!r} to keep its keyword {lost[0]!r} as an attribute")
    return {name: getattr(task, name) for name in names}


def keys() -> tuple[str, ...]:
    """Those that any built-in task has."""
    return (
        "kind",
        *dict.fromkeys(field.name for task in tasks.KINDS.values() for field in _schema.keys(task)),
    )


def from_values(values: Mapping[str, Any], own: Task | None = None) -> Task:
    """`own` is the one task, besides those registered, that the section may name."""
    given = dict(values)
    kind = given.pop("kind", DEFAULT.kind)
    if own is not None and own.kind == kind:
        task, is_new = own, False
        entry = TASKS[kind] if _brought(own) else Entry(type(own))
    else:
        try:
            entry, is_new = TASKS.find(kind, "task.kind"), True
        except ValueError as error:
            raise ValueError(f"{error}; or pass it to train and load_run as task=") from None
    known = [*_schema.meanings(entry.factory, ""), *entry.keywords]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"the task {kind!r} has no key {unknown[0]!r}; {_schema.suggest(unknown[0], known)}")
    brought = {k: each.checked(f"task.{k}", given.pop(k)) for k, each in entry.keywords.items() if k in given}
    if is_new or any(listed(getattr(task, name)) != listed(value) for name, value in brought.items()):
        task = entry.factory(**arguments(entry, brought, "task", kind))
    return task.replace(**given)


def check_keep(task: Task, keep: str) -> None:
    choices = ["loss", *(figure.name for figure in task.figures)]
    if keep not in choices:
        raise ValueError(
            f"unknown train.keep {keep!r} for the task {task.kind!r}; {_schema.suggest(keep, choices)}"
        )


def to_values(task: Task) -> dict[str, Any]:
    brought = {name: listed(value) for name, value in _brought(task).items() if value is not None}
    return {"kind": task.kind, **_schema.values(task, ""), **brought}


def comments(task: Task) -> dict[str, str]:
    brought = dict.fromkeys(_brought(task), f"of the task {task.kind}")
    return {"kind": ", ".join(TASKS), **_schema.meanings(task, ""), **brought}


def carried_over(old: Task, new: Task) -> dict[str, Any]:
    """The section for `new` in the place of `old`, whose keys stay where `new` has them at their default."""
    before, defaults = to_values(old), {field.name: field.default for field in _schema.keys(new)}
    kept = {
        name: before[name] for name in defaults if name in before and getattr(new, name) == defaults[name]
    }
    if new.reads == "class":  # It has no steps to leave out.
        kept.pop("warmup_steps", None)
    return to_values(new) | kept


def setup_of(data: Settings) -> tasks.Setup:
    names = data.targets if data.target_type == "numbers" else data.classes
    # A step of audio is a whole number of samples, and over hours the difference would show.
    dt = round(data.dt * data.sample_rate) / data.sample_rate if data.is_audio else data.dt
    return tasks.Setup(names, data.per_step, data.target_mean, data.target_deviation, dt=dt)
