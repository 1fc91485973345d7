"""What `propose` takes for a task, and what it leaves as clips with a class each."""

import numpy as np
import pytest
import soundfile

from fewfire.data import Settings, load, propose
from tests.data.series.test_targets import in_units, noise, write

FILES = [f"{label}/{k}.wav" for label in ("no", "yes") for k in range(2)]
LABELS = [name.split("/")[0] for name in FILES]


@pytest.fixture
def clips(tmp_path):
    for k, name in enumerate(FILES):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / name, 0.1 * noise(1600, k), 16000)
    return tmp_path


@pytest.mark.parametrize(
    "columns",
    [
        {"label": LABELS, "duration": [0.1, 0.12, 0.11, 0.1]},
        {"target": [30, 30, 41, 41], "fold": [1, 2, 1, 2]},
        {"start": [3.5, 0, 7, 1], "end": [3.6, 0.1, 7.1, 1.1], "class": LABELS},
    ],
)
def test_notes_in_a_list_of_clips_are_no_targets(columns, clips):
    write(clips / "list.csv", path=FILES, **columns)
    assert propose(clips / "list.csv").is_clips


def test_a_list_of_clips_may_give_numbers(clips):
    write(clips / "list.csv", path=FILES, label=[0.5, 1.25, 3, 2])
    settings = propose(clips / "list.csv")
    assert (settings.target_type, settings.targets, settings.per_step) == ("numbers", ("label",), False)


def test_transcripts_beside_clips_are_no_targets(clips):
    for name in FILES:
        (clips / name).with_suffix(".txt").write_text("Well,\nI would say so.\n")
    with pytest.warns(UserWarning, match="txt"):
        assert propose(clips).is_clips


def test_a_note_in_a_list_of_tables_is_no_target(tmp_path):
    for k in range(4):
        write(tmp_path / f"{k}.csv", ax=noise(9, k), ay=noise(9, k + 4), az=noise(9, k + 8))
    write(tmp_path / "list.csv", path=[f"{k}.csv" for k in range(4)], label=LABELS, kg=[70.5, 61, 82, 55])
    settings = propose(tmp_path / "list.csv", gain=0)
    assert (settings.target_type, settings.magnitudes, settings.rotate, settings.gain) == (
        "class",
        True,
        50,
        0,
    )


def test_whole_numbers_beside_a_label_are_signals_and_windows_suit_the_stretches(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 500, (2, 200))
    write(tmp_path / "log.csv", time=np.arange(200), x=x, y=y, label=np.repeat(["sit", "run"] * 5, 20))
    settings = propose(tmp_path / "log.csv")
    assert (settings.source, settings.signals, settings.target_type) == ("series", ("x", "y"), "step-classes")
    assert propose(tmp_path / "log.csv", target_type="class").window_steps == 10


def test_what_lies_beside_spikes_is_decoded_from_them(tmp_path):
    for day in ("mon", "tue"):
        write(tmp_path / f"{day}_spikes.csv", t_ms=[0, 11, 12, 35, 79], unit=[0, 1, 1, 2, 0])
        write(tmp_path / f"{day}_hand.csv", time_s=[0.02, 0.04, 0.06], speed=[2.5, 4, 8])
    settings = propose(tmp_path)
    assert (settings.source, settings.targets, settings.dt) == ("events", ("speed",), 0.02)


def test_a_stack_of_windows_is_not_taken_for_frames(tmp_path):
    np.save(tmp_path / "X_train.npy", np.zeros((6, 5, 3)))
    np.save(tmp_path / "y_train.npy", np.arange(6) % 2)
    with pytest.raises(ValueError, match=r"X_train\.npy: holds an array of shape \[6, 5, 3\]"):
        propose(tmp_path)


def test_windows_that_overlap_too_much_are_refused_before_they_are_made(tmp_path):
    np.savez(tmp_path / "long.npz", x=noise(100_000), target=noise(100_000, 1))
    with pytest.raises(ValueError, match=r"overlap by [\d,]+ steps in all.*raise stride"):
        load(Settings.of("series", target_type="numbers", window_steps=20_000, stride=1), tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("load,target\n0.5,1\n#DIV/0!,2\n0.7,3.5\n", "line 3: expected a number for 'load'"),
        ("load,target\n0.5,(1.5)\n0.6,(2)\n0.7,3.5\n", "line 2: expected a number for 'target'"),
        ("load,target\n", "has no rows under its header"),
        ("load,label\n0.5,\n0.6,\n0.7,\n", "found no label for 'label' in"),
        ("path,age\nlog.csv,3.5\nTotal,3.5\n", "line 3"),
    ],
)
def test_a_proposal_names_the_fault_of_a_table(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(propose(tmp_path / "log.csv"), tmp_path / "log.csv")


def test_labels_that_differ_by_a_slip_get_a_warning(tmp_path):
    write(tmp_path / "log.csv", load=noise(40), label=["walk", "sit", "Walk", "sit"] * 10)
    with pytest.warns(UserWarning, match="count as two classes"):
        load(propose(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("sides", "flip"), [("left right " * 2, ("ax", "gy", "gz")), ("left left right right", ())]
)
def test_a_watch_worn_on_both_wrists_is_mirrored_unless_that_tells_the_class(sides, flip, tmp_path):
    names = ["ax", "ay", "az", "gx", "gy", "gz"]
    for k in range(4):
        write(tmp_path / f"{k}.csv", **{name: noise(9, 6 * k + n) + 3 for n, name in enumerate(names)})
    write(tmp_path / "list.csv", path=[f"{k}.csv" for k in range(4)], label=LABELS, side=sides.split())
    splits = load(propose(tmp_path, rotate=0, gain=0, noise=0, stretch=0, magnitudes=False), tmp_path)
    assert splits.settings.flip == flip
    scale = splits.settings.signal_mean, splits.settings.signal_deviation
    plain = in_units(splits.train[0][0], *scale)
    ratios = (in_units(splits.train.augmented(0, epoch)[0][0], *scale) / plain for epoch in range(12))
    signs = {tuple(row) for ratio in ratios for row in ratio.round(decimals=3).tolist()}
    assert signs == {(1,) * 6, tuple(-1 if name in flip else 1 for name in names)}
