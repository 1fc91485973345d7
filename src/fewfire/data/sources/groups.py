"""Groups of recordings, such as speakers, and splits that keep each group on one side."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable

from fewfire._schema import suggest
from fewfire._words import counted
from fewfire.data._files import natural, text_of
from fewfire.data._settings import Settings
from fewfire.data.formats.tables import key_of
from fewfire.data.sources.items import Item, lot

# Columns that say who was recorded. The earlier name wins where a table has several.
_PEOPLE = "speaker subject user participant patient person talker signer writer client"


def with_groups(items: list[Item], group: str) -> list[Item]:
    """Gives each item its group, from the column of that name or else by that pattern in its path."""
    if not group or not items:
        return items
    columns = list(dict.fromkeys(column for item in items for column in item.columns))
    # Punctuation means nothing in a column's name, but everything in a pattern.
    fold = str.lower if "(" in group else key_of
    if same := [column for column in columns if fold(column) == fold(group)]:
        names = [next((item.columns[c] for c in same if c in item.columns), "") for item in items]
    else:
        pattern = _pattern(group, columns)
        names = [(found[1] or "") if (found := pattern.search(item.name)) else "" for item in items]
    spellings: dict[str, str] = {}
    grouped = []
    for item, name in zip(items, names, strict=True):
        if not name.strip():
            fix = "fill in that column" if same else "change the pattern"
            raise ValueError(f"group = '{group}' gives no group for {item.name}; {fix}, or unset group")
        grouped.append(item._replace(group=spellings.setdefault(identity(name), " ".join(name.split()))))
    return grouped


def _pattern(group: str, columns: list[str]) -> re.Pattern[str]:
    try:
        pattern = re.compile(text_of(group))
    except re.error as error:
        raise ValueError(f"group = '{group}' is neither a column nor a regular expression: {error}") from None
    if pattern.groups == 0:
        known = f" ({suggest(group, columns)})" if columns else ""
        raise ValueError(
            f"group = '{group}' is no column of this data{known}, nor a regular expression with the "
            "group's part of a path in brackets, such as '([a-z]+)_[0-9]+[.]wav'"
        )
    return pattern


def identity(name: str) -> str:
    """The same for "Ann" and "ann", and for "07" and "7", since a slip in typing must not split a group."""
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", " ".join(text_of(name).casefold().split()))


def _stem(column: str) -> str:
    return re.sub("(id|name|number|no)$", "", key_of(column))


def is_person(column: str) -> bool:
    return _stem(column) in _PEOPLE.split()


def people_column(items: list[Item]) -> str:
    """The column that says who was recorded, unless it names one person only or is itself the label."""
    columns = {_stem(column): column for column in items[0].columns}
    for column in (columns[name] for name in _PEOPLE.split() if name in columns):
        pairs = {(item.label, item.columns.get(column)) for item in items}
        if len(pairs) > len({label for label, _ in pairs}):
            return column
    return ""


def hold_out_groups(items: list[Item], settings: Settings) -> list[Item]:
    """Makes the splits that `settings` names, and those that the data set lacks, from whole groups."""
    items = _place_named(items, settings)
    given = {item.split for item in items}
    shares = {"test": settings.test, "validation": settings.validation}
    lacking = [split for split, share in shares.items() if share and split not in given]
    trained = _groups_in(items, "train")
    for done, split in enumerate(lacking if trained else ()):
        members = [(item.group, item.label) for item in items if item.split == "train"]
        elsewhere = {item.group for item in items if item.split != "train"}
        taken = choose_groups(members, shares[split], settings.seed, len(lacking) - done, elsewhere)
        if not taken:
            raise ValueError(_too_few(items, trained, lacking, settings))
        items = [i._replace(split=split) if i.split == "train" and i.group in taken else i for i in items]
    if not trained and (settings.test_groups or settings.validation_groups):
        count = len({item.group for item in items})
        raise ValueError(f"test_groups and validation_groups leave none of the {count:,} groups to train on")
    for split in ("validation", "test"):
        if shared := _groups_in(items, "train") & _groups_in(items, split):
            warnings.warn(
                f"the data's own {split} split shares {_counted(shared)} with training, so its accuracy will "
                f"flatter the model; set {split}_groups to replace it",
                stacklevel=3,
            )
    return items


def choose_groups(
    members: list[tuple[str, str]], share: float, seed: int, spare: int = 1, last: Iterable[str] = ()
) -> set[str]:
    """The groups to hold out, given each recording's group and class.

    Groups are tried in the order of a hash, with those in `last` at the end. One is taken if that brings the
    classes nearer to their `share`, and afterwards if it has a class that is still missing. Every class keeps
    some recordings for training, and at least `spare` groups stay.
    """
    contents: dict[str, Counter[str]] = defaultdict(Counter)
    for group, label in members:
        contents[group][label] += 1
    total, late = Counter(label for _, label in members), set(last)
    order = sorted(contents, key=lambda group: (group in late, lot(seed, group)))
    held: Counter[str] = Counter()
    taken: set[str] = set()

    def comes_nearer(counts: Counter[str]) -> bool:
        gaps = ((share * total[label] - held[label], count) for label, count in counts.items())
        return sum(abs(gap) - abs(gap - count) for gap, count in gaps) > 0

    def adds_a_class(counts: Counter[str]) -> bool:
        return any(held[label] == 0 for label in counts)

    for helps in (comes_nearer, adds_a_class):
        for group in order:
            counts = contents[group]
            can_go = all(held[label] + count < total[label] for label, count in counts.items())
            if group not in taken and len(order) - len(taken) > spare and can_go and helps(counts):
                taken.add(group)
                held.update(counts)
    return taken


def _place_named(items: list[Item], settings: Settings) -> list[Item]:
    """Named groups replace the data set's own split of that kind, whose other recordings go to training."""
    known = {item.group for item in items}
    test, validation = (_find(key, settings, known) for key in ("test_groups", "validation_groups"))
    if both := test & validation:
        raise ValueError(f"the group {min(both)!r} is in both test_groups and validation_groups")
    if test:
        items = _replace_split(items, "test", test)
        if _groups_in(items, "train") & _groups_in(items, "validation"):
            items = _replace_split(items, "validation", set())
    if validation:  # The test set stays as it is, so that runs with other validation groups can be compared.
        if tested := validation - {item.group for item in items if item.split != "test"}:
            raise ValueError(f"validation_groups names {min(tested)!r}, whose recordings are all test data")
        moved = _replace_split(items, "validation", validation)
        items = [old if old.split == "test" else new for old, new in zip(items, moved, strict=True)]
    return items


def _replace_split(items: list[Item], split: str, groups: set[str]) -> list[Item]:
    return [
        item._replace(split=split if item.group in groups else "train" if item.split == split else item.split)
        for item in items
    ]


def _find(key: str, settings: Settings, known: set[str]) -> set[str]:
    """The groups that a setting names. A bare number will do for the one name that holds it: 3 for user03."""
    by_identity, found = {identity(group): group for group in known}, set()
    for name in getattr(settings, key):
        wanted = identity(name)
        numbered = [group for each, group in by_identity.items() if re.findall("[0-9]+", each) == [wanted]]
        if wanted not in by_identity and len(numbered) != 1:
            choices = suggest(name, sorted(known, key=natural))
            raise ValueError(f"{key} names {name!r}, which is none of the {len(known):,} groups; {choices}")
        found.add(by_identity.get(wanted) or numbered[0])
    return found


def _groups_in(items: list[Item], split: str) -> set[str]:
    return {item.group for item in items if item.split == split}


def _counted(groups: set[str]) -> str:
    names = sorted(groups, key=natural)
    listed = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
    return f"{counted(len(names), 'group')} ({listed})"


def _too_few(items: list[Item], trained: set[str], lacking: list[str], settings: Settings) -> str:
    everyone = {item.group for item in items}
    left = "" if trained == everyone else f", of which the other splits leave {_counted(trained)}"
    need = "with every class in training" if len(trained) > len(lacking) else "which need one each"
    return (
        f"group = '{settings.group}' gives {_counted(everyone)}{left}: too few for the splits train and "
        f'{" and ".join(lacking)}, {need}. Record more, set {lacking[-1]} = 0, or set group = ""'
    )
