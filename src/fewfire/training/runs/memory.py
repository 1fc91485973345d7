"""What a taught run keeps beside its model, to be tested and taught again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fewfire.data import Samples, Settings
from fewfire.training.runs import folders, storage


@dataclass(frozen=True)
class Memory:
    budget: int
    first_classes: tuple[str, ...]  # Those that the run's data set supplies.
    readout: storage.Tensors  # As trained. The saved model has the class means in its place.
    exemplars: Samples
    test: Samples  # Of the classes taught since.

    def save(self, folder: Path) -> None:
        (exemplars, exemplars_info), (test, test_info) = self.exemplars.state(), self.test.state()
        info = {"budget": self.budget, "first_classes": self.first_classes}
        storage.save(
            folder / folders.MEMORY,
            "exemplars",
            storage.pack(readout=self.readout, exemplars=exemplars, test=test),
            {**info, "exemplars": exemplars_info, "test": test_info},
        )

    @staticmethod
    def load(folder: Path, settings: Settings) -> Memory | None:
        """None for a run that was never taught."""
        if not (folder / folders.MEMORY).exists():
            return None
        tensors, info = storage.load(folder / folders.MEMORY, "exemplars")
        exemplars, test = (
            Samples.from_state(storage.unpack(tensors, name), info[name], settings)
            for name in ("exemplars", "test")
        )
        return Memory(
            info["budget"], tuple(info["first_classes"]), storage.unpack(tensors, "readout"), exemplars, test
        )
