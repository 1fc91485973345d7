import io
import sys

import h5py
import numpy as np
import pytest

from fewfire.data import Settings, encode
from fewfire.data._event_files import read_events
from fewfire.data._recording import encode_recording
from tests.data.writers import (
    EVENT,
    aedat_bytes,
    aedat_packet,
    counted,
    csv_text,
    frames_of,
    nmnist_bytes,
    random_events,
    write,
    write_array,
)

EVENTS = random_events()
EXPECTED = counted(EVENTS, 8, 4000)
PLAIN = np.stack([EVENTS[name] for name in "xypt"], axis=1)


def read(path, **changes):
    options = {"sensor": [8, 8, 2], "dt": 0.004, "origin": "zero"} | changes
    return frames_of(encode(path, Settings.of("events", **options)))


def test_numpy_files(tmp_path):
    np.savez_compressed(
        tmp_path / "a.npz", ts=EVENTS["t"], x=EVENTS["x"], y=EVENTS["y"], pol=EVENTS["p"] * 2 - 1
    )
    np.savez(tmp_path / "b.npz", events=EVENTS, label=3)
    shuffled = write_array(tmp_path / "c.NPY", np.random.default_rng(0).permutation(EVENTS))
    for path in tmp_path / "a.npz", tmp_path / "b.npz", shuffled:
        np.testing.assert_array_equal(read(path, time_unit="us"), EXPECTED)
    plain = write_array(tmp_path / "d.npy", PLAIN / [1, 1, 1, 1e6])
    np.testing.assert_array_equal(read(plain, time_unit="s", columns=list("xypt")), EXPECTED)
    with pytest.raises(ValueError, match="unnamed columns"):
        read(plain, time_unit="s")


def test_events_win_over_the_pictures_beside_them(tmp_path):
    np.savez(tmp_path / "a.npz", events=EVENTS, frames=np.ones((3, 8, 8)))
    np.savez(tmp_path / "b.npz", events=PLAIN, frames=np.ones((3, 8, 8)))
    for name in "ab":
        found = read(tmp_path / f"{name}.npz", time_unit="us", columns=list("xypt"))
        np.testing.assert_array_equal(found, EXPECTED)


@pytest.mark.parametrize(
    ("shape", "sensor"),
    [((2, 3, 5), (5, 3, 2)), ((1, 3, 5), (5, 3, 1)), ((3, 5), (5, 3, 1)), ((3, 2, 5), (30,)), ((9,), (9,))],
)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float64])
def test_frames_are_one_step_each(tmp_path, shape, sensor, dtype):
    frames = np.random.default_rng(0).poisson(0.7, (7, *shape)).astype(dtype)
    frames[0] = frames[-2:] = 0
    np.savez(tmp_path / "a.npz", frames=frames, label=3)
    for path in tmp_path / "a.npz", write_array(tmp_path / "a.npy", frames):
        recording = read_events(path)
        assert (recording.unit, recording.sensor) == ("frame", sensor)
        np.testing.assert_array_equal(read(path, sensor=sensor, origin="first"), frames.reshape(7, -1))


def test_frames_keep_real_values_and_are_pooled_and_cropped(tmp_path):
    frames = np.random.default_rng(0).normal(size=(6, 2, 4, 4)).astype(np.float32)
    frames[frames > 0.5], frames[0, 0, 0, 0] = 0, 70_000
    recording = read_events(write_array(tmp_path / "a.npy", frames))
    sample, cropped = encode_recording(recording, Settings.of("events", sensor=[4, 4, 2], steps=8))
    assert cropped == 0
    np.testing.assert_array_equal(
        frames_of(sample.events(32)), np.pad(frames.reshape(6, 32), [(0, 2), (0, 0)])
    )
    settings = Settings.of("events", sensor=[4, 4, 1], resize=[2, 2], steps=5)
    sample, cropped = encode_recording(recording, settings)
    assert cropped == np.count_nonzero(frames[5])
    pooled = frames[:5].astype(float).reshape(5, 2, 2, 2, 2, 2).sum((1, 3, 5)).reshape(5, 4)
    np.testing.assert_array_equal(frames_of(sample.events(4)), pooled.astype(np.float32))


def test_frames_without_any_event_keep_their_length(tmp_path):
    assert read(write_array(tmp_path / "a.npy", np.zeros((5, 2, 8, 8)))).tolist() == [[0] * 128] * 5


@pytest.mark.parametrize("array", [PLAIN[::-1], PLAIN.T, np.hstack([PLAIN, PLAIN[:, :1]]), PLAIN[:, 2:]])
def test_a_list_of_events_is_not_taken_for_frames_unless_it_is_called_so(tmp_path, array):
    with pytest.raises(ValueError, match=r"unnamed columns.*setting columns.*frames=array"):
        read_events(write_array(tmp_path / "a.npy", array))
    np.savez(tmp_path / "a.npz", frames=array)
    assert read_events(tmp_path / "a.npz").frames == len(array)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.ones((2, 3, 2, 8, 8)), "one recording in each file"),
        (np.ones((0, 2, 8, 8)), r"got float64 \[0, 2, 8, 8\]"),
        (np.full((2, 2, 8, 8), np.nan), "got nan in frame 0"),
        (np.ones((2, 2, 8, 9)), "outside the sensor"),
    ],
)
def test_bad_frames(tmp_path, frames, message):
    with pytest.raises(ValueError, match=message):
        read(write_array(tmp_path / "a.npy", frames))


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", events=np.array([{}]))
    for path in tmp_path / "a.npz", write_array(tmp_path / "a.npy", np.array([{}])):
        with pytest.raises(ValueError, match="pickled objects"):
            read(path)


def test_hdf5_files(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as a, h5py.File(tmp_path / "b.hdf5", "w") as b:
        for name in "txyp":
            a[f"events/{name}"] = EVENTS[name]
        a["events/t"].attrs["units"] = np.bytes_(b"microseconds")
        a["image"] = np.zeros((8, 8))
        b["CD/events"] = EVENTS
    np.testing.assert_array_equal(read(tmp_path / "a.h5"), EXPECTED)
    np.testing.assert_array_equal(read(tmp_path / "b.hdf5", time_unit="us"), EXPECTED)
    with h5py.File(tmp_path / "b.hdf5", "a") as b:
        b["right"] = EVENTS
    with pytest.raises(ValueError, match=r"one group or table.*/right"):
        read(tmp_path / "b.hdf5")
    with pytest.raises(ValueError, match=r"cut\.h5: .*truncated"):
        read(write(tmp_path / "cut.h5", (tmp_path / "a.h5").read_bytes()[:-100]))


def test_nmnist_bytes_with_an_overflow(tmp_path):
    np.testing.assert_array_equal(read(write(tmp_path / "a.bin", nmnist_bytes(EVENTS))), EXPECTED)
    marked = np.array([(5, 1, 2, 1), (0, 0, 240, 0), (5, 3, 4, 0)], EVENT)
    expected = counted(np.array([(5, 1, 2, 1), (8197, 3, 4, 0)], EVENT), 8, 4000)
    np.testing.assert_array_equal(read(write(tmp_path / "b.bin", nmnist_bytes(marked))), expected)


def test_aedat_3_skips_what_is_no_valid_polarity_event(tmp_path):
    special = b"\0" + aedat_packet(EVENTS[:3])[1:]
    packets = aedat_packet(EVENTS[:90], spare=2), special, aedat_packet(EVENTS[:5], valid=0)
    path = write(tmp_path / "a.aedat", aedat_bytes(*packets, aedat_packet(EVENTS[90:])))
    np.testing.assert_array_equal(read(path), EXPECTED)
    last, first = np.array([(2**31 - 1, 0, 0, 0)], EVENT), np.array([(3999, 0, 0, 0)], EVENT)
    write(path, aedat_bytes(aedat_packet(last), aedat_packet(first, overflow=1)))
    assert read(path, origin="first")[:, 0].tolist() == [1, 1]


@pytest.mark.parametrize("suffix", ["aedat4", "raw", "dat", "es"])
def test_camera_formats(tmp_path, monkeypatch, suffix):
    faery = pytest.importorskip("faery")
    path = tmp_path / f"a.{suffix}"
    faery.events_stream_from_array(EVENTS.astype(faery.EVENTS_DTYPE), (8, 8)).to_file(path, zero_t0=False)
    np.testing.assert_array_equal(read(path.rename(path := tmp_path / f"É.{suffix.upper()}")), EXPECTED)
    cut = {"aedat4": 1000, "es": 10}.get(suffix, -1)
    with pytest.raises(ValueError, match="truncated"):
        read(write(tmp_path / f"cut.{suffix}", path.read_bytes()[:cut]))
    monkeypatch.setitem(sys.modules, "faery", None)
    with pytest.raises(ImportError, match=r"fewfire\[cameras\]"):
        read(path)


CSV = csv_text(EVENTS)
SECONDS = "Time [s];X;Y;Polarity\n" + "".join(
    f"{t / 1e6:.6f};{x};{y};{p}\n" for t, x, y, p in EVENTS.tolist()
)


def saved_by_numpy():
    text = io.StringIO()
    np.savetxt(text, PLAIN, header="x y p t")
    return text.getvalue()


@pytest.mark.parametrize(
    "contents",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace("\n", "\r").rstrip(),
        "sep=;\nRecording 7, left camera;;;\n;;;\n" + CSV.replace(",", ";") + ";;;\n",
        CSV.replace(",", ", ") + "t, x, y, p\n# the end\n",
        CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n"),
        "".join(f'"{line}",note\n'.replace(",", '","', 3) for line in CSV.splitlines()),
        SECONDS,
        SECONDS.replace(".", ","),
        saved_by_numpy(),
    ],
    ids=lambda contents: ascii(contents[:16]),
)
def test_tables_as_people_save_them(tmp_path, contents):
    np.testing.assert_array_equal(read(write(tmp_path / "a.csv", contents), time_unit="us"), EXPECTED)


def test_a_table_without_a_header_needs_its_columns(tmp_path):
    path = write(tmp_path / "a.txt", csv_text(EVENTS, "a title").replace(",", " "))
    np.testing.assert_array_equal(read(path, columns=["t_us", "x", "y", "p"]), EXPECTED)
    with pytest.raises(ValueError, match="setting columns"):
        read(path, time_unit="us")


def test_nanoseconds_since_1970_keep_every_digit(tmp_path):
    start = 1_700_000_000_000_000_001
    path = write(
        tmp_path / "a.csv", f"t_ns,channel\n{start},0\n{start + 3_999_999},0\n{start + 4_000_000},0\n"
    )
    assert read(path, sensor=[1], origin="first")[:, 0].tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"425,000,000,001 steps.*check the time unit"):
        read(path, sensor=[1])


def test_exponents_that_lose_no_digit_are_numbers(tmp_path):
    path = write(tmp_path / "a.csv", "t_us,channel\n5.00E+02,0\n1.225E+04,0\n")
    assert read(path, sensor=[1])[:, 0].tolist() == [1, 0, 0, 1]


def test_a_step_that_is_not_exact_in_binary_keeps_its_edges(tmp_path):
    path = write(tmp_path / "a.csv", "t_us,channel\n" + "".join(f"{4100 * n},0\n" for n in range(500)))
    assert read(path, sensor=[1], dt=0.0041)[:, 0].tolist() == [1] * 500


def test_a_time_unit_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match=r'a\.csv: the unit of its times is not stated.*"us" \(0\.099'):
        read(write(tmp_path / "a.csv", CSV))


def test_resizing_pools_pixels(tmp_path):
    pooled = EXPECTED.reshape(-1, 2, 2, 4, 4, 2).sum((3, 5)).reshape(len(EXPECTED), -1)
    np.testing.assert_array_equal(
        read(write(tmp_path / "a.bin", nmnist_bytes(EVENTS)), resize=[4, 2]), pooled
    )


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.bin", nmnist_bytes(EVENTS)[:-2], "truncated"),
        ("a.bin", b"", "is empty"),
        ("a.aedat", aedat_bytes(aedat_packet(EVENTS))[:-8], "truncated"),
        ("a.aedat", aedat_bytes(aedat_packet(EVENTS))[:70], "truncated"),
        ("a.aedat", b"#!AER-DAT2.0\r\n", "only 3.1 and 4"),
        ("a.raw", b"% date 2020\n\0\0", "which version"),
        ("a.npy", b"\x93NUMPY\x01\x00\x46\x00{'descr'", "truncated"),
        ("a.npz", b"PK\x03\x04", "truncated"),
        ("a.xlsx", b"PK", "expected a file of events"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv", CSV[:-3], "line 201 has no value for 'p'"),
        ("a.csv", CSV + "Total,1,2,3\n", "line 202: expected a number for 't', got 'Total'"),
        ("a.csv", "t,x,y,p\n0,5,1,1,1\n", "line 2 has 5 values"),
        ("a.csv", "t;x;y;p\n1,250;1;1;1\n", "decimal or a thousands separator"),
        ("a.csv", "t;x;y;p\n1.250;1;1;1\n", "decimal or a thousands separator"),
        ("a.csv", "t,x,y,p\n1.7E+15,1,1,1\n", "spreadsheet has rounded"),
        ("a.csv", "t,x,y,p\nnan,1,1,1\n", "line 2: expected a number"),
        ("a.csv", "t,x,y,p\n1,1.5,1,1\n", "whole numbers"),
        ("a.csv", "t,x,y,p\n1,1,1,2\n", "polarities"),
        ("a.csv", "t,x,y,p\n1,1,-1,1\n", "outside the sensor"),
        ("a.csv", "t,x,y\n1,1,1\n", "no polarity"),
        ("a.csv", "t,time,x,y,p\n1,1,1,1,1\n", "both 't' and 'time'"),
    ],
    ids=lambda value: value if len(value) < 30 else "...",
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(write(tmp_path / name, contents), time_unit="us")
