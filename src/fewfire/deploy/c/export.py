"""Puts the files of a C export together."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from fewfire import __version__
from fewfire.deploy._files import PathLike, check_free, named, write_files
from fewfire.deploy._runs import Deployable, RunLike, deployable
from fewfire.deploy.c import text, vector
from fewfire.deploy.c.network import Network
from fewfire.deploy.c.parts import Part, labels_of, parts_of

MOST_WEIGHTS = 2**26  # As text they then take a gigabyte, which few compilers survive.


class Footprint(NamedTuple):
    """What an export needs on a 32-bit processor.

    Attributes:
        flash: The bytes of its tables, without its code and that of `math.h`.
        ram: The bytes of its state, without the stack.
        operations: The multiply-adds of the model's step with every unit active.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> ff.deploy.to_c(model, "sized").operations
        176
    """

    flash: int
    ram: int
    operations: int


def to_c(
    model: torch.nn.Module | RunLike,
    folder: PathLike,
    name: str = "model",
    bits: int = 32,
    *,
    overwrite: bool = False,
) -> Footprint:
    """Writes a model as C99 that needs no heap and no library but `math.h`.

    Args:
        model: A model or a run, as for `Stream`. A run adds its front end, its detector, and a `main.c` that
            tests them. If its encoding needs whole recordings, the front end is left out, with a warning.
        folder: Where `NAME.h` and `NAME.c` go. It may exist.
        name: The name of the files, and the start of each public identifier.
        bits: 32, or 8 for weights of int8 with a scale for each source. The arithmetic is float32 in both.
        overwrite: Whether the files may exist already.

    Returns:
        The `Footprint` of the export.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> flash, ram, operations = ff.deploy.to_c(model, "firmware", name="spotter", bits=8)
    """
    home, names = named(folder), {f"{text.check_name(name)}.h": "model.h.j2", f"{name}.c": "model.c.j2"}
    names |= {} if isinstance(model, torch.nn.Module) else {"main.c": "main.c.j2"}
    check_free(home, names, overwrite)
    found = deployable(model, bits)
    if (weights := sum(op.weights.values.size for op in found.plan.synaptic)) > MOST_WEIGHTS:
        raise ValueError(f"the model has {weights:,} weights, and the limit for C is {MOST_WEIGHTS:,}")
    network, parts = Network(found.plan), _parts(found)
    tables = [*network.tables, *(table for part in parts for table in part.tables)]
    members = [*network.members, *(member for part in parts for member in part.members)]
    members.sort(key=lambda member: -member.item_size)  # Then only the end can have padding.
    values = {"version": __version__, "name": name, "NAME": name.upper(), "bits": bits, "plan": found.plan}
    values |= {
        "network": network,
        "needs": network.needs,
        "parts": parts,
        "tables": tables,
        "members": members,
    }
    values |= _test_of(found, parts) if parts else {}
    write_files(home, {file: _render(template, values) for file, template in names.items()}, overwrite)
    ram, alignment = sum(each.item_size * (each.length or 1) for each in members), members[0].item_size
    flash = sum(table.values.nbytes for table in tables)
    return Footprint(flash, ram + -ram % alignment, sum(op.most_work for op in found.plan.synaptic))


def _parts(run: Deployable) -> list[Part]:
    if run.settings is None:
        return []
    try:
        return [labels_of(run), *parts_of(run)]
    except ValueError as error:
        warnings.warn(f"the export holds only the model, and takes encoded steps: {error}", stacklevel=3)
        return [labels_of(run._replace(units=None))]


def _test_of(run: Deployable, parts: list[Part]) -> dict[str, Any]:
    kind = parts[1].template if len(parts) > 1 else "frames"
    raw, outputs = vector.vector_of(run, kind)
    tables = [text.Table("test_input", raw), text.Table("test_output", np.nan_to_num(outputs))]
    word_step = None
    if parts[-1].template == "detector":
        sure, word_step = vector.word_of(run.detector, run.plan.output.size)
        tables.append(text.Table("test_word", sure))
    return {
        "kind": kind,
        "test_tables": tables,
        "raw": raw,
        "word_step": word_step,
        "tolerance": vector.TOLERANCE,
    }


def _render(template: str, values: dict[str, Any]) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fewfire.deploy.c"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": text.number, "quoted": text.string}
    return environment.get_template(template).render(values).encode("ascii")
