"""Scenes as a data set, whose samples are drawn when they are asked for."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewfire.data._settings import Settings
from fewfire.data.batches.collate import Batch
from fewfire.data.batches.samples import Samples
from fewfire.data.encoding.store import Store
from fewfire.data.spotting.scenes import Scenes


def plain_samples(
    made: Iterable[tuple[np.ndarray, np.ndarray]], names: list[str], settings: Settings
) -> Samples:
    """From the levels and targets of each. `names` need be complete only once `made` has run out."""
    targets = []

    def rows() -> Iterable[tuple[np.ndarray]]:
        for levels, own in made:
            targets.append((own,))
            yield (levels.ravel(),)

    store, every = Store(rows()), np.arange(len(names))
    return Samples(
        settings.classes, settings, store, names, [""] * len(names), every, every, None, Store(targets)
    )


class _Drawing(Store):
    """Stands for a store of the scenes' levels (part 0) or targets (part 1), and holds nothing."""

    def __init__(self, scenes: Scenes, draw: tuple[int, ...], part: int) -> None:
        self.scenes, self.draw, self.part = scenes, draw, part

    def scene(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self.scenes.draw(np.random.default_rng([row, *self.draw]))

    def __getitem__(self, row: int) -> tuple[np.ndarray, ...]:
        return (self.scene(row)[self.part].ravel(),)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _Drawing, (self.scenes, self.draw, self.part)


@dataclass(frozen=True, eq=False, repr=False)
class DrawnSamples(Samples):
    """Each scene is a pure function of its number and of the seed and epoch that `augmented` is given."""

    _store: _Drawing

    @staticmethod
    def of(scenes: Scenes, settings: Settings) -> "DrawnSamples":
        every, names = (
            np.arange(settings.scenes),
            [f"scene {number + 1}" for number in range(settings.scenes)],
        )
        levels, targets = (_Drawing(scenes, (), part) for part in (0, 1))
        return DrawnSamples(
            settings.classes, settings, levels, names, [""] * len(names), every, every, None, targets
        )

    @functools.cached_property
    def labels(self) -> Tensor:
        return super().labels

    @property
    def lengths(self) -> Tensor:
        return torch.full((len(self),), self._store.scenes.steps)

    def augmented(self, seed: int, epoch: int) -> Samples:
        levels, targets = (_Drawing(self._store.scenes, (seed, epoch + 1), part) for part in (0, 1))
        return dataclasses.replace(self, _store=levels, _targets=targets)

    def batch(self, indices: Iterable[int]) -> Batch:
        """Draws each scene once, for its levels and its targets together."""
        rows = self._select(indices).tolist()
        drawn = plain_samples(map(self._store.scene, rows), [""] * len(rows), self._settings)
        return drawn.batch(range(len(rows)))
