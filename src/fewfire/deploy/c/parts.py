"""What a run adds to its model in C. Each part has a template for the header and one for the source."""

from typing import Any, NamedTuple

import numpy as np

from fewfire import data
from fewfire.deploy._runs import Deployable
from fewfire.deploy.c.text import Member, Table


class Part(NamedTuple):
    template: str
    of: Any  # The value whose constants the templates read.
    members: tuple[Member, ...] = ()
    tables: tuple[Table, ...] = ()


def parts_of(run: Deployable) -> list[Part]:
    """Raises a `ValueError` that names the setting, if one needs the whole recording."""
    assert run.settings is not None
    data.check_causal(run.settings)
    parts = [{"audio": _audio, "events": _events, "series": _series}[run.settings.kind](run.settings)]
    if run.detector is not None:
        scores = Member("float", "scores", len(run.detector.classes))
        members = scores, Member("int", "wait"), Member("unsigned long long", "steps")
        parts.append(Part("detector", run.detector, members))
    return parts


def labels_of(run: Deployable) -> Part:
    """The names of the outputs, and for numbers their units."""
    rows = () if run.units is None else zip(("target_mean", "target_deviation"), run.units, strict=True)
    return Part("labels", run, tables=tuple(Table(*row) for row in rows))


def _audio(settings: data.Settings) -> Part:
    front = data.front_end(settings)
    window, size, filters = front.tables
    # A triangular filter is one run of bins, so only that is stored.
    spans = np.array([[bins[0], bins[-1] + 1] for bins in map(np.flatnonzero, filters.T)], np.int32)
    tables = {
        "hann": window,
        "cosines": np.cos(2 * np.pi * np.arange(size // 2 + 1) / size).astype(np.float32),
        "band_bins": spans,
        "band_weights": np.concatenate([row[a:b] for row, (a, b) in zip(filters.T, spans, strict=True)]),
    }
    sizes = {"recent": front.width, "spectrum": size, "features": front.inputs}
    sizes |= {"held": front.bands} if front.spike else {}
    sizes |= {"offset": front.bands} if front.adapt else {}
    members = [Member("float", *each) for each in sizes.items()]
    members += Member("long", "oldest"), Member("long", "since_step")
    return Part("audio", front, tuple(members), tuple(Table(*each) for each in tables.items()))


def _events(settings: data.Settings) -> Part:
    width, height, polarities = (*settings.sensor, 1, 1)[:3]
    columns, rows, _ = data.grid_of(settings)
    sizes = {"width": width, "height": height, "polarities": polarities, "columns": columns, "rows": rows}
    return Part("events", sizes, (Member("float", "counts", settings.inputs),))


def _series(settings: data.Settings) -> Part:
    members = [Member("float", "features", settings.inputs)]
    members += [Member("float", "held", settings.shape[1])] * (settings.encoding == "spikes")
    tables = [
        Table(name, np.array(getattr(settings, name), float)) for name in ("signal_mean", "signal_deviation")
    ]
    if settings.magnitudes:
        tables.append(Table("magnitude_weights", data.magnitude_weights(settings).T.ravel()))
    if settings.lags:
        members += (
            Member("float", "earlier", max(settings.lags) * len(settings.signals)),
            Member("long", "oldest"),
        )
        tables.append(Table("lags", np.array(settings.lags, np.int32)))
    return Part("series", settings, tuple(members), tuple(tables))
