"""Loads the state dicts of models that version 0.1 converted, in which a convolution was a module apart."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class OldKeys:
    """Notes where each of those modules has gone, and as a hook of `load_state_dict` renames their keys."""

    places: list[int] = field(default_factory=list)  # The present position of each.
    convolutions: set[int] = field(default_factory=set)  # Their old positions.

    def note(self, place: int, is_convolution: bool = False) -> None:
        if is_convolution:
            self.convolutions.add(len(self.places))
        self.places.append(place)

    def __call__(self, model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        own = {"module.weight": "input_weight", "module.bias": "bias"}
        # The first convolution has kept its position, so only an old state dict has this key.
        if f"{prefix}{min(self.convolutions)}.module.weight" not in state:
            return
        renamed = {}
        for old, new in enumerate(self.places):
            for key in [key for key in state if key.startswith(f"{prefix}{old}.")]:
                name = key.removeprefix(f"{prefix}{old}.")
                name = own.get(name, name) if old in self.convolutions else name
                value = state.pop(key)
                # That version kept a NIR neuron's gain even where only rounding made it differ from 1.
                if name != "gain" or hasattr(model[new], name) or (value - 1).abs().max() > 1e-6:
                    renamed[f"{prefix}{new}.{name}"] = value
        state.update(renamed)
