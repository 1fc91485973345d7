import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch.utils.data import DataLoader

from fewfire.data import Samples, Settings, _kernels, collate, concat, load_examples
from fewfire.data._sparse import Sparse
from fewfire.data.encoding import store
from fewfire.events import Events, lists
from tests.data.writers import EVENT, frames_of, random_events, write_array, write_tone

CAMERA = {"source": "events", "sensor": [8, 8, 2], "time_unit": "us", "origin": "zero", "dt": 0.005}
AUDIO = {"source": "audio", "mean": -60, "deviation": 20, "normalize": False, "dt": 0.01}
NOTHING = {"shift": 0, "stretch": 0, "jitter": 0, "drop": 0, "noise": 0}
EVERYTHING = {"shift": 0.02, "stretch": 0.3, "jitter": 2, "drop": 0.2, "noise": 0.2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    for index in range(4):
        write_array(
            root / f"events/{index % 2}/{index}.npy", random_events(index, 500, 8, 50_000 * (index + 1))
        )
        write_tone(root / f"audio/{index % 2}/{index}.wav", 1000 + 100 * index, seconds=0.3 + index / 10)
    write_array(root / "one/0.npy", np.array([(102_000, 4, 4, 1)], EVENT))
    return root


def examples(folder, base, name=None, **changes):
    quiet = NOTHING | ({"gain": 0} if base["source"] == "audio" else {})
    return load_examples(folder / (name or base["source"]), Settings.of(**base | quiet | changes))


def dense(x):
    return x if isinstance(x, torch.Tensor) else x.to_dense()


@pytest.mark.parametrize("base", [CAMERA, AUDIO, AUDIO | {"encoding": "spikes"}])
def test_augmentation_is_a_pure_function_of_seed_epoch_and_sample(folder, base):
    samples = examples(folder, base, **EVERYTHING)
    clean = dense(samples[2][0]).clone()
    first = dense(samples.augmented(7, 3)[2][0])
    torch.manual_seed(1), np.random.seed(1)
    again = examples(folder, base, **EVERYTHING).subset([3, 2]).augmented(7, 3)
    assert torch.equal(dense(again[1][0]), first)
    for other in samples, samples.augmented(7, 4), samples.augmented(8, 3):
        assert not torch.equal(dense(other[2][0]), first)
    assert torch.equal(dense(samples[2][0]), clean)
    assert torch.equal(dense(examples(folder, base).augmented(7, 3)[2][0]), clean)
    fast, slow = again.batch(torch.tensor([1, 0])), collate([again[1], again[0]])
    assert all(torch.equal(dense(a), dense(b)) for a, b in zip(fast, slow, strict=True))


@given(st.integers(0, 2**32 - 1), st.sampled_from([(1, 1, 1), (63, 1, 1), (8, 4, 2), (13, 5, 2)]))
def test_warping_events_equals_a_loop(seed, grid):
    random, (width, height, polarities) = np.random.default_rng(seed), grid
    frames = [random.poisson(0.5, (steps, polarities, height, width)) for steps in (6, 1, 3)]
    # Each way in which a store holds units and values.
    types = [(np.uint16, np.uint16), (np.uint32, np.uint16), (np.uint16, np.float32)]
    lists = [sparse(each.reshape(len(each), 1, -1)) for each in frames]
    held = store.Store((o, u.astype(a), v.astype(b)) for (o, u, v), (a, b) in zip(lists, types, strict=True))
    expected, changes = np.zeros((8, 3, polarities, height, width)), []
    for b, (steps, places) in enumerate(zip((8, 2, 5), held.places(range(3)), strict=True)):
        (dx, dy), origin, pace = random.integers(-2, 3, 2), random.uniform(-3, 3), random.uniform(0.5, 4)
        timing = _kernels.Timing(steps, int(origin * 2**32), int(pace * 2**32))
        changes.append(_kernels.EventChange(*map(_kernels.Place._make, places), timing, dx, dy, 0, seed))
        for index, (row, p, y, x) in enumerate(np.argwhere(frames[b])):
            lost, tick = divmod(_kernels.hashed(seed + index), 65536)
            step = int((row + (tick + 1) / 65536 - origin) // pace)  # The step in which its tick ends.
            if 0 <= step < steps and lost >= 16384 and 0 <= x + dx < width and 0 <= y + dy < height:
                expected[step, b, p, y + dy, x + dx] += frames[b][row, p, y, x]
    warped = _kernels.warp_events(held.bytes, changes, grid, 0.25)
    assert all(map(np.array_equal, warped, sparse(expected.reshape(8, 3, -1))))


def test_send_on_delta_equals_a_loop():
    levels, lengths = np.random.default_rng(0).normal(0, 3, (9, 5)).round(1), [2, 6, 1]
    expected = np.zeros((6, 3, 10))
    for b, clip in enumerate(np.split(levels, [2, 8])):
        held = np.zeros(5)
        for t, row in enumerate(clip):
            moved = np.trunc(row - held)
            expected[t, b], held = np.maximum([*moved, *-moved], 0), held + moved
    assert all(map(np.array_equal, _kernels.send_on_delta(levels, lengths), sparse(expected)))


def sparse(frames):
    return Sparse.of(Events.from_dense(torch.from_numpy(frames).float()))


def test_frames_of_doubles_are_augmented_like_others(tmp_path):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/0.npy", np.random.default_rng(0).normal(size=(6, 5)))

    def drawn():
        settings = Settings.of("events", sensor=[5], **EVERYTHING)
        return dense(load_examples(tmp_path, settings).augmented(0, 0)[0][0])

    single = drawn()
    torch.set_default_dtype(torch.float64)
    try:
        assert single.any() and torch.equal(double := drawn(), single) and double.dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def places(folder, **changes):
    samples = examples(folder, CAMERA, "one", **changes)
    found = np.concatenate([np.argwhere(frames_of(samples.augmented(0, n)[0][0])) for n in range(300)])
    assert len(found) == 300
    return set(found[:, 0]), {tuple(map(int, np.unravel_index(unit, (2, 8, 8)))) for unit in found[:, 1]}


def test_shift_stretch_and_jitter_cover_their_range_and_no_more(folder):
    assert places(folder, shift=0.01) == (set(range(18, 23)), {(1, 4, 4)})
    assert places(folder, stretch=0.1)[0] - {23} == set(range(18, 23))
    assert places(folder, jitter=1) == ({20}, {(1, y, x) for y in (3, 4, 5) for x in (3, 4, 5)})


def test_drop_and_noise_have_their_share(folder):
    clean = frames_of(examples(folder, CAMERA)[3][0])
    for change, sign, share in (({"drop": 0.3}, -1, 0.3), ({"noise": 0.4}, 1, 0.2)):
        samples = examples(folder, CAMERA, **change)
        drawn = [samples.augmented(0, epoch)[3][0] for epoch in range(100)]
        difference = sign * (np.stack([frames_of(each) for each in drawn]) - clean)
        assert difference.min() == 0 and difference.sum() / 100 / 500 == pytest.approx(share, abs=0.03)
        for each in map(lists, drawn):
            assert ((each.rows() * 128 + each.indices).diff() > 0).all() and (each.values > 0).all()


def test_audio_changes_are_as_large_as_asked(folder):
    def drawn(**change):
        samples = examples(folder, AUDIO, **change)
        return [samples.augmented(0, epoch)[3][0] * 20 - 60 for epoch in range(60)]

    def power(levels):
        return 10 ** (levels.double() / 10) - 1e-8

    def centre(levels, axis):
        weights = power(levels).sum(1 - axis)
        return float((weights * torch.arange(len(weights))).sum() / weights.sum())

    clean = drawn()[0]
    for change, measure, low, high in [
        ({"gain": 6}, lambda x: float(x.max() - clean.max()), -6, 6),
        ({"shift": 0.03}, lambda x: centre(x, 0) - centre(clean, 0), -3, 3),
        ({"jitter": 2}, lambda x: centre(x, 1) - centre(clean, 1), -2, 2),
        ({"stretch": 0.2}, lambda x: len(x) - len(clean), -12, 12),
        ({"noise": 0.5}, lambda x: float(power(x).sum() / power(clean).sum() - 1), 0, 0.25),
        ({"drop": 0.2}, lambda x: int((x == -60).all(1).sum()), 0, 12),
    ]:
        values, span = [measure(levels) for levels in drawn(**change)], high - low
        assert low - span / 50 <= min(values) < low + span / 5, change
        assert high - span / 5 < max(values) <= high + span / 50, change


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_samples_beyond_the_memory_limit_are_mapped_and_reach_workers(folder, monkeypatch, context):
    expected = examples(folder, CAMERA).batch(range(4)).x.to_dense()
    monkeypatch.setattr(store, "MEMORY_LIMIT", 3000)
    samples = examples(folder, CAMERA)
    assert isinstance(samples._store._buffer.obj, np.memmap)
    (batch,) = DataLoader(samples, 4, num_workers=1, collate_fn=collate, multiprocessing_context=context)
    assert torch.equal(batch.x.to_dense(), expected)
    assert torch.equal(pickle.loads(pickle.dumps(samples)).batch(range(4)).x.to_dense(), expected)


@pytest.mark.parametrize("base", [CAMERA, AUDIO])
def test_saved_and_joined_samples_stay_the_same_and_augmentable(folder, base):
    samples = examples(folder, base, **EVERYTHING)
    settings = Settings.of(**base | {"gain": 0} if base is AUDIO else base)
    settings = Settings.of(**settings.to_dict() | EVERYTHING)
    parts = []
    for kept in [], [3, 0]:
        tensors, info = samples.subset(kept).state()
        parts.append(Samples.from_state(load(save(tensors)), json.loads(json.dumps(info)), settings))
    ones = examples(folder, base, f"{base['source']}/1")
    joined = concat([parts[0], ones, parts[1]])
    assert joined.classes == ("0", "1") and joined.labels.tolist() == [1, 1, 1, 0]
    assert torch.equal(dense(joined[0][0]), dense(ones[0][0]))
    assert torch.equal(dense(joined.augmented(1, 2)[2][0]), dense(samples.augmented(1, 2)[3][0]))
    with pytest.raises(ValueError, match="encoded with dt"):
        concat([samples, examples(folder, base, dt=0.02)])


def test_samples_saved_in_version_1_load_and_damage_is_refused():
    saved = json.loads((Path(__file__).parent / "samples_v1.json").read_text())

    def restored(**changes):
        values = saved["tensors"] | changes
        tensors = {
            k: torch.tensor(v, dtype=torch.int32 if k in ("units", "counts") else None)
            for k, v in values.items()
        }
        return Samples.from_state(tensors, saved["info"], Settings.of("events", sensor=[3]))

    assert frames_of(restored()[0][0]).tolist() == [[1, 0, 2], [0, 5, 0]]
    damage = {
        "units": [0, 3, 1],
        "offsets": [0, 4, 3],
        "counts": [1, 0, 5],
        "labels": [2],
        "units_sizes": [2],
    }
    for name, values in damage.items():
        with pytest.raises(ValueError, match="damaged"):
            restored(**{name: values})
