"""A made-up input, and the outputs that it must give, for the `main` that tests an export.

Another compiler rounds differently, and a value that lies within rounding of a threshold then takes the other
branch. A test that failed for that reason would tell nothing. So an input is used only as far as its outputs
stay the same when the weights and the loudness are changed by somewhat more than rounding does.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fewfire import data
from fewfire.deploy._machine import Machine
from fewfire.deploy._plan import Plan, Rows, Synaptic
from fewfire.deploy._runs import Deployable

TOLERANCE = 1e-3  # Of an output's size, or of 1 if that is larger.
_STEPS, _MOST_VALUES, _TRIES = 24, 2**15, 8
_MOST_EVENTS = 256  # In a step.
_NUDGES = (3e-6, -3e-6, 1e-5)
_LONGEST_WORD = 10_000  # Steps.


class Vector(NamedTuple):
    raw: np.ndarray  # A row for each step.
    outputs: np.ndarray


def vector_of(run: Deployable, kind: str) -> Vector:
    """`kind` is the template of the front end, or "frames" where there is none."""
    random = np.random.default_rng(0)
    exact, nudged = Machine(run.plan), {size: Machine(_nudged(run.plan, size, random)) for size in _NUDGES}

    def outputs(machine: Machine, raw: np.ndarray, gain: float = 1) -> np.ndarray:
        machine.reset()
        return machine.outputs(_frames(run, kind, raw, gain))

    found = []
    for _ in range(_TRIES):
        raw = _made_up(run, kind, random)
        expected = outputs(exact, raw)
        errors = np.abs([outputs(machine, raw, 1 + size) - expected for size, machine in nudged.items()])
        is_steady = (errors <= TOLERANCE / 4 * np.maximum(np.abs(expected), 1)).all((0, 2))
        steps = max(int(is_steady.cumprod().sum()), 1)
        found.append(Vector(raw[:steps], expected[:steps]))
        if steps == len(raw):
            break
    raw, expected = max(found, key=lambda each: len(each.raw))
    return Vector(raw, expected if kind == "frames" else run.in_units(expected))


def word_of(detector: Any, outputs: int) -> tuple[np.ndarray, int]:
    """Outputs that are sure of the last class, and the step at which they are reported; 0 for never."""
    sure = np.zeros(outputs, np.float32)
    sure[len(detector.classes) - 1] = 10
    reports = detector.start().push(np.broadcast_to(sure, (_LONGEST_WORD, outputs)))
    return sure, round(reports[0].time / detector.dt) if reports else 0


def _nudged(plan: Plan, size: float, random: np.random.Generator) -> Plan:
    def changed(op: Any) -> Any:
        signs = random.integers(0, 2, op.weights.values.shape, np.int8) * 2 - 1
        return replace(op, weights=Rows(op.weights.values * (1 + np.float32(size) * signs)))

    return replace(
        plan, operations=tuple(changed(op) if isinstance(op, Synaptic) else op for op in plan.operations)
    )


def _made_up(run: Deployable, kind: str, random: np.random.Generator) -> np.ndarray:
    def steps(width: int) -> int:
        return min(max(_MOST_VALUES // width, 2), _STEPS)

    settings, inputs = run.settings, run.plan.input.size
    assert settings is not None
    if kind == "audio":  # Noise that swells and fades, and a rising tone.
        hop = data.front_end(settings).hop
        t = np.arange(steps(hop) * hop) / (steps(hop) * hop)
        sound = random.normal(0, 300, len(t)) * (1.2 + np.sin(9 * t)) + 1500 * np.sin(0.2 * len(t) * t**2)
        return sound.astype(np.int16).reshape(-1, hop)
    if kind == "events":
        count = min(inputs // 8 + 1, _MOST_EVENTS)
        return random.integers(0, (*settings.sensor, 1, 1)[:3], (steps(3 * count), count, 3), np.int32)
    if kind == "series":
        return random.normal(
            settings.signal_mean, settings.signal_deviation, (steps(inputs), len(settings.signals))
        )
    return random.poisson(0.3, (steps(inputs), inputs)).astype(np.float32)


def _frames(run: Deployable, kind: str, raw: np.ndarray, gain: float) -> Any:
    assert run.settings is not None
    if kind == "audio":
        return data.live(run.settings).push(raw.ravel() * (gain / 2**15))
    if kind == "events":  # With steps of a second, an event's time is its step.
        events = {"t": np.arange(len(raw)).repeat(raw.shape[1])} | dict(
            zip("xyp", raw.reshape(-1, 3).T, strict=True)
        )
        return data.LiveEvents(replace(run.settings, dt=1.0), "s").push(events, len(raw))
    return data.live(run.settings).push(raw) if kind == "series" else raw
