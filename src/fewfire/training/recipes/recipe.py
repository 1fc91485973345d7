"""A recipe: the data, the model and the training of one run, as plain values."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewfire import _schema
from fewfire._atomic import write_atomically
from fewfire._schema import meanings, suggest
from fewfire.data import MAX_STEPS, Settings
from fewfire.tasks import Task
from fewfire.training.recipes import task_settings, toml
from fewfire.training.recipes.layer_tables import with_key
from fewfire.training.recipes.model_settings import DECLARED, ModelSettings, brought_keys, check_names
from fewfire.training.recipes.registry import REGISTRIES
from fewfire.training.recipes.settings import DELAYED, ParallelSettings, TrainSettings

PathLike = str | os.PathLike[str]
VERSION = 1
_FOLDER = Path(__file__).parent
RECIPES = tuple(sorted(file.stem for file in _FOLDER.glob("*.toml")))

_PATHS = ("path", "start_from", "background", "other")
# In the order in which a key without its section is looked up.
_KEYS = {
    "train": tuple(TrainSettings.__dataclass_fields__),
    "model": DECLARED,
    "data": ("path", *(name for name in Settings.__dataclass_fields__ if name != "target_type")),
    "parallel": tuple(ParallelSettings.__dataclass_fields__),
    "task": task_settings.keys(),
}


@dataclass(frozen=True)
class Recipe:
    """The checked, frozen settings of a run. Make one with `Recipe.read` or `Recipe.from_dict`.

    The page "Recipe keys" lists the keys of each section.

    Attributes:
        data: The `[data]` section, as `fewfire.data.Settings`.
        model: The `[model]` section, with an attribute for each key.
        train: The `[train]` section.
        path: The data's folder, if it has one.
        parallel: The `[parallel]` section.
        task: The `[task]` section, as a `fewfire.tasks.Task`.

    Example:
        >>> recipe = ff.training.Recipe.read("digits").replace({"cell": "alif", "train.epochs": 5})
        >>> recipe.model.cell, recipe.train.epochs
        ('alif', 5)
        >>> ff.training.Recipe.from_dict(recipe.to_dict()) == recipe
        True
        >>> recipe.with_task(ff.tasks.Classify(balance=True)).write("mine.toml")
        >>> text, task = recipe.to_toml(), recipe.task_for()
    """

    data: Settings
    model: ModelSettings
    train: TrainSettings
    path: str = ""
    parallel: ParallelSettings = dataclasses.field(default_factory=ParallelSettings)
    task: Task = task_settings.DEFAULT

    def __post_init__(self) -> None:
        if self.data.target_type != self.task.reads:  # The task decides, so that a file says it only once.
            object.__setattr__(self, "data", dataclasses.replace(self.data, target_type=self.task.reads))

    @staticmethod
    def read(source: PathLike, task: Task | None = None) -> Recipe:
        """Reads a recipe.

        Args:
            source: One of `RECIPES`, or the path of a TOML file. Paths in the file are relative to it.
            task: A task of your own, if the file names one.

        Returns:
            The recipe.
        """
        file = locate(source)
        try:
            recipe = Recipe.from_dict(toml.read(file), task)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        path, origin, background, other = (
            name and os.path.abspath(file.parent / os.path.expanduser(name))
            for name in (recipe.path, recipe.train.start_from, recipe.data.background, recipe.data.other)
        )
        data = dataclasses.replace(recipe.data, background=background, other=other)
        return dataclasses.replace(
            recipe, data=data, path=path, train=dataclasses.replace(recipe.train, start_from=origin)
        )

    @staticmethod
    def from_dict(values: Mapping[str, Any], task: Task | None = None) -> Recipe:
        """Makes a recipe of plain values.

        Args:
            values: The sections, as in `{"data": {...}, "model": {...}, "train": {...}}`. Only `data.source`
                is required.
            task: A task of your own, if the values name one.

        Returns:
            The recipe.
        """
        sections = _checked_sections(values)
        data, model = sections["data"], sections["model"]
        path = data.pop("path", "")
        if not isinstance(path, str):
            raise ValueError(f"expected data.path to be a path in quotes, got {path!r}")
        if any(character < " " for character in path):
            raise ValueError(f"data.path reads as {path!r}; write a path with / or in single quotes")
        if "source" not in data:
            raise ValueError('expected a [data] section with a source, such as source = "digits"')
        given = ModelSettings.of(model)
        if idle := _idle(sections, given):
            names = ", ".join(f"{section}.{key}" for section, key in idle)
            who = f"the cell {given.cells[0]!r}" if len(given.cells) == 1 else "this mix of cells"
            if any(key in _OF_DELAYS for _, key in idle):
                who = f"without delays, {who}"
            warnings.warn(f"{who} has no use for {names}", stacklevel=2)
        for section, key in idle:
            del sections[section][key]
        train, parallel = TrainSettings(**sections["train"]), ParallelSettings(**sections["parallel"])
        task = task_settings.from_values(sections["task"], task)
        task_settings.check_keep(task, train.keep)
        settings = Settings.of(**data, target_type=task.reads)
        return Recipe(settings, ModelSettings.of(model), train, path, parallel, task)

    def replace(self, changes: Mapping[str, Any]) -> Recipe:
        """Changes some keys, as `--set` does.

        Args:
            changes: Values by key, such as `{"model.cell": "egru", "epochs": 5, "layers.0.conv.kernel": 5}`.

        Returns:
            A changed copy.
        """
        named, values = with_full_keys(changes), self.to_dict()
        values["model"] = _changed_model(self.model.to_change(), named)
        model = ModelSettings.of(values["model"])
        stale = _idle(values, model)
        if model.thresholds_changes != self.model.thresholds_changes:
            stale.append(("model", "threshold"))
        for section, key in stale:
            if f"{section}.{key}" not in named:  # Those that were asked for get a warning.
                values[section].pop(key, None)
        if "task.kind" in named:
            given = {name.removeprefix("task."): v for name, v in named.items() if name.startswith("task.")}
            new = task_settings.from_values(given, self.task)
            values["task"] = task_settings.carried_over(self.task, new)
        for name, value in named.items():
            section, key = name.split(".", 1)
            if section == "model":
                continue
            if key in _PATHS and isinstance(value, str | os.PathLike) and value:
                value = os.path.abspath(os.path.expanduser(value))
            values.setdefault(section, {})[key] = value
        return Recipe.from_dict(values, self.task)

    def with_task(self, task: Task) -> Recipe:
        """Changes the task. Keys that the task leaves at their defaults keep the recipe's values.

        Args:
            task: The new task.

        Returns:
            A changed copy.
        """
        sections = {"model": self.model.to_change(), "task": task_settings.carried_over(self.task, task)}
        return Recipe.from_dict(self.to_dict() | sections, task)

    def task_for(self, training: bool = False) -> Task:
        """Sets the task up for this recipe's data.

        Args:
            training: Whether it is for training, which alone smooths the labels.

        Returns:
            A task that is ready to `score`.
        """
        smoothing = self.train.label_smoothing if training else 0.0
        return self.task.on(
            task_settings.setup_of(self.data)._replace(training=training, smoothing=smoothing)
        )

    def to_dict(self) -> dict[str, Any]:
        """Gives every setting that applies.

        Returns:
            Plain values by section, such that `Recipe.from_dict(r.to_dict()) == r`.
        """
        data = {"source": self.data.source} | ({"path": self.path} if self.path else {})
        data |= {name: value for name, value in self.data.to_dict().items() if name != "target_type"}
        sections = {
            name: _schema.values(each, *_cases(self.model)) for name, each in self._sections().items()
        }
        sections["model"] = self.model.to_dict()
        task = {} if self.task == task_settings.DEFAULT else {"task": task_settings.to_values(self.task)}
        return {"version": VERSION, "data": data, **task, **sections}

    def to_toml(self) -> str:
        """Gives the recipe as a file would hold it.

        Returns:
            TOML text, with a comment on each setting.
        """
        comments = {name: meanings(each, *_cases(self.model)) for name, each in self._sections().items()}
        comments["model"] = self.model.meanings()
        comments["data"] = self.data.describe() | {"path": "the data's folder or list, relative to this file"}
        comments |= {} if self.task == task_settings.DEFAULT else {"task": task_settings.comments(self.task)}
        return toml.write(self.to_dict(), comments)

    def write(self, file: PathLike) -> None:
        """Writes the text of `to_toml`.

        Args:
            file: The path. A file that is there already is replaced.
        """
        write_atomically(Path(file), self.to_toml())

    def _sections(self) -> dict[str, Any]:
        """Those after [data] that a file of this recipe has."""
        parallel = {} if self.parallel == ParallelSettings() else {"parallel": self.parallel}
        return {"model": self.model, "train": self.train, **parallel}


def saved_recipe(values: Mapping[str, Any], task: Task | None = None) -> Recipe:
    """The recipe in a run's files. One that has no `data.max_steps` was trained on whole recordings."""
    whole = {} if values["data"].get("source") == "series" else {"max_steps": MAX_STEPS}
    return Recipe.from_dict({**values, "data": whole | values["data"]}, task)


def locate(source: PathLike) -> Path:
    """The file of a recipe."""
    if source in RECIPES:
        return _FOLDER / f"{source}.toml"
    file = Path(source).expanduser()
    if file.is_dir() or file.suffix.lower() in (".csv", ".tsv"):
        what = "a folder" if file.is_dir() else "a table"
        raise ValueError(f"{source} is {what}, not a recipe; `fewfire recipe DATA` writes one for your data")
    if not file.exists():
        hint = "" if file.suffix or len(file.parts) > 1 else f"; {suggest(source, RECIPES)}"
        raise FileNotFoundError(f"there is no recipe file or built-in recipe {str(source)!r}{hint}")
    return file


def with_full_keys(changes: Mapping[str, Any] | None) -> dict[str, Any]:
    check_names(
        {key.rpartition(".")[2]: v for key, v in (changes or {}).items() if not key.startswith("task.")}
    )
    return {_full_key(key): value for key, value in (changes or {}).items()}


def _full_key(name: str) -> str:
    """`name` as section.key. A misspelt name raises and suggests the nearest."""
    if within := re.fullmatch(r"(?:model\.)?layers(?:\.([^.]*)|\[([^.]*)\])(\..*)?", name):
        return f"model.layers.{within[1] or within[2] or ''}{within[3] or ''}"
    section, _, key = name.rpartition(".")
    if section == "task":  # Each task has keys of its own, and checks them.
        return name
    tables = [*_KEYS.items(), ("model", brought_keys()), ("task", task_settings.TASKS.keywords())]
    homes = [home for home, keys in tables if key in keys]
    if not section and key not in _OF_COMMANDS and (rivals := _registered_homes(key) - {*homes[:1]}):
        raise ValueError(f"the key {key!r} has two meanings; write {min(rivals)}.{key} or {homes[0]}.{key}")
    if homes and (not section or section in homes):
        return f"{section or homes[0]}.{key}"
    if homes:
        raise ValueError(f"unknown recipe key {name!r}; did you mean '{homes[0]}.{key}'?")
    known = [key for home, keys in tables if home == section or section not in _KEYS for key in keys]
    raise ValueError(f"unknown recipe key {name!r}; {suggest(_SYNONYMS.get(key, key), known)}")


def _registered_homes(key: str) -> set[str]:
    """The sections in which a user's own factory has this keyword."""
    return {
        "task" if kind == "task" else "model"
        for kind, registry in REGISTRIES.items()
        if any(key in registry[name].keywords for name in registry.keys() - registry.built_in)
    }


_OF_COMMANDS = "path", "epochs", "device", "backend", "workers"  # Options set these by their short names.
# Other libraries' names, which no measure of spelling would match.
_SYNONYMS = {"lr": "learning_rate", "theta": "threshold", "neuron": "cell"}


def _checked_sections(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if (version := values.get("version", VERSION)) != VERSION:
        raise ValueError(f"expected version = {VERSION}, which this fewfire reads, got version {version!r}")
    if isinstance(model := values.get("model"), Mapping):
        check_names(model)
    for section, table in values.items():
        if section == "version":
            continue
        if section not in _KEYS and isinstance(table, Mapping):
            raise ValueError(f"unknown section [{section}]; {suggest(section, _KEYS)}")
        if section not in _KEYS:
            raise ValueError(f"the key {section!r} belongs under [{_full_key(section).split('.')[0]}]")
        if not isinstance(table, Mapping):
            raise ValueError(f"expected {section} to be a section, [{section}], got {table!r}")
        for key in table:
            if _full_key(f"{section}.{key}").startswith("model.layers."):
                raise ValueError(
                    f"the key {key!r} is for --set; a file has a [[model.layers]] for each layer"
                )
    return {section: dict(values.get(section, {})) for section in _KEYS}


def _changed_model(values: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """[model] with the changes that are to it, in their order."""
    changed = dict(values)
    for name, value in named.items():
        match name.split("."):
            case ["model", "layers", index, *within]:
                layers = ModelSettings.of(changed).to_dict().get("layers", [])
                changed["layers"] = with_key(layers, [index, *within], value)
            case ["model", key]:
                changed[key] = value
                if key == "layers" and value:
                    changed.pop("hidden", None)
                if key == "hidden" and value and changed.pop("layers", None):
                    warnings.warn("model.hidden takes the place of the recipe's model.layers", stacklevel=3)
    return changed


def _cases(model: ModelSettings) -> set[str]:
    return {*model.cases, *([DELAYED] if model.has_delays else [])}


_OF_DELAYS = meanings(TrainSettings, DELAYED).keys() - meanings(TrainSettings, "").keys()


def _idle(sections: Mapping[str, Any], model: ModelSettings) -> list[tuple[str, str]]:
    """The (section, key) of each setting that is given, and that this model has no use for."""
    cases = _cases(model)
    used = {"model": ["layers", *model.meanings()], "train": meanings(TrainSettings, *cases)}
    return [(name, key) for name, keys in used.items() for key in sections[name] if key not in keys]
