import io
import struct
import sys

import h5py
import numpy as np
import pytest

from fewfire.data import Settings, encode, load, propose
from fewfire.data.encoding.binning import encode_recording
from fewfire.data.formats.event_files import read_events
from fewfire.data.formats.tables import read_text
from tests.data.writers import (
    EVENT,
    aedat2_bytes,
    aedat_bytes,
    aedat_packet,
    asl_arrays,
    counted,
    csv_text,
    dat_bytes,
    davis_records,
    dvs128_records,
    frames_of,
    matlab_bytes,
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
    assert read_events(path).sensor == (8, 8, 2)
    cut = {"aedat4": 1000, "es": 10}.get(suffix, -1)
    with pytest.raises(ValueError, match="truncated"):
        read(write(tmp_path / f"cut.{suffix}", path.read_bytes()[:cut]))
    monkeypatch.setitem(sys.modules, "faery", None)
    if suffix != "dat":
        with pytest.raises(ImportError, match=r"fewfire\[cameras\]"):
            read(path)


def rows_of(path, columns=()):
    recording = read_events(path, columns)
    return list(zip(*(field.tolist() for field in recording[:4]), strict=True)), recording.sensor


def corners(width, height):
    return np.array([(0, 0, 0, 0), (7, width - 1, 1, 1), (7, 2, height - 1, 0), (900, 5, 6, 1)], EVENT)


@pytest.mark.parametrize("named", [True, False])
def test_aedat_2_skips_frames_imu_samples_and_triggers(tmp_path, named):
    events, path = corners(128, 128), tmp_path / "a.aedat"
    write(path, aedat2_bytes([(1 << 15, 0), *dvs128_records(events)], "retina.DVS128" * named))
    assert rows_of(path) == (events.tolist(), (128, 128, 2) * named)
    events, others = corners(346, 260), [(1 << 31 | 0x123, 1), (1 << 31 | 3 << 10 | 9, 2), (1 << 10, 3)]
    write(path, aedat2_bytes([*others, *davis_records(events), *others], "davis.Davis346red" * named))
    assert rows_of(path) == (events.tolist(), (346, 260, 2) * named)


def test_aedat_2_of_a_simulated_vga_camera(tmp_path):
    events = corners(640, 480)
    records = [(y << 11 | x << 1 | p, t) for t, x, y, p in events.tolist()]
    assert rows_of(write(tmp_path / "a.aedat2", aedat2_bytes(records, note="by v2e")))[0] == events.tolist()


@pytest.mark.parametrize("x", [5, 160, 208])
def test_a_first_event_that_looks_like_a_comment(tmp_path, x):
    events = np.array([(0x0D0A, x, 140, 1), (0x0E0A, 1, 2, 0)], EVENT)
    assert struct.pack(">I", davis_records(events)[0][0]).startswith(b"#")
    assert rows_of(write(tmp_path / "a.aedat", aedat2_bytes(davis_records(events))))[0] == events.tolist()


def test_a_32_bit_clock_is_unwrapped(tmp_path):
    times = [2**31 - 1, 2**31 + 1, 2**32 - 2, 2**32 + 1, 2**32 - 1, 2**32 + 5, 2**33 - 2**30, 2**33 + 3]
    events = np.array([(t, 1, 2, 1) for t in times], EVENT)
    for name, contents in ("a.aedat", aedat2_bytes(dvs128_records(events))), ("a.dat", dat_bytes(events)):
        assert rows_of(write(tmp_path / name, contents))[0] == events.tolist()


def test_prophesee_dat_without_a_size(tmp_path):
    events = corners(1500, 900)
    assert rows_of(write(tmp_path / "a.dat", dat_bytes(events))) == (events.tolist(), ())


@pytest.mark.parametrize("version", ["dat1", "dat2"])
def test_prophesee_dat_as_faery_writes_it(tmp_path, version):
    faery, events = pytest.importorskip("faery"), corners(304, 240)
    events["t"] += 1005
    stream = faery.events_stream_from_array(events.astype(faery.EVENTS_DTYPE), (304, 240))
    stream.to_file(tmp_path / "a.dat", version=version)
    assert rows_of(tmp_path / "a.dat") == (events.tolist(), (304, 240, 2))


@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"oned_as": "row"}])
def test_matlab_files(tmp_path, options):
    notes = {"label": 3, "name": "a", "parts": np.array([1, "b"], object), "nothing": []}
    for arrays in asl_arrays(EVENTS), {"TD": asl_arrays(EVENTS)}:
        path = write(tmp_path / "a.mat", matlab_bytes(arrays | notes, **options))
        assert rows_of(path)[0] == EVENTS.tolist()
    write(path, matlab_bytes(asl_arrays(EVENTS[:1]), **options))
    assert rows_of(path)[0] == EVENTS[:1].tolist()
    write(path, matlab_bytes({"events": PLAIN.astype(float), "label": 3}, **options))
    assert rows_of(path, tuple("xypt"))[0] == EVENTS.tolist()
    write(path, matlab_bytes({"frames": EXPECTED.reshape(-1, 2, 8, 8)}, **options))
    np.testing.assert_array_equal(read(path), EXPECTED)


def test_matlab_files_that_are_hdf5(tmp_path):
    fields = {name: array[None] for name, array in asl_arrays(EVENTS).items()}
    for arrays in fields, {"events": PLAIN.T}, {"frames": EXPECTED.reshape(-1, 2, 8, 8).T}:
        with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
            file.update(arrays | {"label": np.ones((1, 1))})
        with open(tmp_path / "a.mat", "r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file")
        np.testing.assert_array_equal(
            read(tmp_path / "a.mat", time_unit="us", columns=list("xypt")), EXPECTED
        )


ROWS = "".join(f"{t / 1e6:.6f} {x} {y} {p}\n" for t, x, y, p in EVENTS.tolist())
SIMULATED = (
    "# events from a simulator\n# Each line is time (float s), x, y, polarity (0=off, 1=on) in that order\n"
)


@pytest.mark.parametrize("columns", [[], list("txyp")])
@pytest.mark.parametrize(
    "start",
    [
        SIMULATED,
        "#!events.txt\n# Format is time (float s), x, y, polarity (0=off, 1=on)\n# User name: me\n",
        "# time [s], x, y and polarity\n# 2026\n",
        "# columns: t_s x y p\n",
        "% t_s,x,y,p\n",
        "A list of time, x and y\nt_s x y p\n",
        "# time x y polarity\nt_s x y p\n# made by me\n",
        SIMULATED + "8 8\n",
    ],
)
def test_columns_that_a_sentence_names(tmp_path, start, columns):
    np.testing.assert_array_equal(read(write(tmp_path / "a.txt", start + ROWS), columns=columns), EXPECTED)


@pytest.mark.parametrize(
    "start", ["# x and time are swapped\n", "# columns: t x y\n", "# t x y p (see docs)\n"]
)
def test_the_setting_columns_wins_over_a_sentence(tmp_path, start):
    path = write(tmp_path / "a.txt", start + "".join(f"{x} {y} {p} {t}\n" for x, y, p, t in PLAIN.tolist()))
    np.testing.assert_array_equal(read(path, columns=list("xypt"), time_unit="us"), EXPECTED)


def test_a_first_line_with_the_width_and_height(tmp_path):
    path = write(tmp_path / "a.txt", csv_text(EVENTS, "12,9").replace(",", " "))
    assert rows_of(path) == rows_of(path, tuple("txyp")) == (EVENTS.tolist(), (12, 9, 2))


@pytest.mark.parametrize(
    ("name", "contents", "given"),
    [
        ("a.aedat", aedat2_bytes(davis_records(EVENTS)), {}),
        ("a.dat", dat_bytes(EVENTS), {}),
        ("a.mat", matlab_bytes(asl_arrays(EVENTS)), {"time_unit": "us"}),
        ("a.txt", SIMULATED + ROWS, {}),
        ("b.txt", "8 8\n" + ROWS, {"time_unit": "s"}),
    ],
    ids=lambda value: value if len(value) == 5 else "",
)
def test_a_folder_of_classes_loads(tmp_path, name, contents, given):
    for label in "left", "right":
        write(tmp_path / label / name, contents)
    data = load(propose(tmp_path, dt=0.004, origin="zero", **given), tmp_path)
    np.testing.assert_array_equal(frames_of(data.train[1][0]), EXPECTED)


@pytest.mark.parametrize("text", ["t,x\n1,2\n", "path,label\n1.wav,ÄÖÜß", "a;b\n€ “x”;café", "°±§;µs\n\x1a"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_short_texts_in_each_encoding(tmp_path, recwarn, text, encoding):
    assert read_text(write(tmp_path / "a.csv", text.encode(encoding))) == text.rstrip("\x1a")
    assert len(recwarn) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.es", b"Event Stream\2\0\0\4\x08\0\x08\0", "is a colour Event Stream"),
        ("a.es", b"Event Stream\1\0\0\1", "Event Stream of version 1"),
        ("a.aedat", b"#!AER-DAT3.0\r\n", "is AEDAT '3.0'"),
        ("a.aedat", b"# old\r\n" + bytes(6), "AEDAT 1.0"),
        ("a.aedat", aedat2_bytes([(1, 1)], "ch.unizh.ini.jaer.chip.cochlea.CochleaAMS1c"), "'CochleaAMS1c'"),
        ("a.aedat", aedat2_bytes([(0x12345078, 1)]), "names no AEChip"),
        ("a.aedat", aedat_bytes(b"\x0c" + aedat_packet(EVENTS)[1:]), "neuron chip's spikes"),
        ("a.dat", dat_bytes(EVENTS, kind=14), "events of type 14"),
        ("a.raw", b"% evt 4.0\n" + bytes(8), "EVT 4.0"),
        ("a.mat", matlab_bytes({"x": PLAIN}, format="4"), "version 5 or later"),
        ("a.mat", matlab_bytes({"x": np.array([1, "b"], object)}), "cells, tables and sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_intact_file_of_another_kind_is_not_called_damaged(tmp_path, name, contents, message):
    with pytest.raises(ValueError, match=message) as raised:
        read_events(write(tmp_path / name, contents))
    assert "damaged" not in str(raised.value) and "truncated" not in str(raised.value)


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
        ("a.aedat", aedat2_bytes(davis_records(EVENTS))[:-3], "truncated"),
        ("a.aedat", aedat2_bytes([])[:22], "truncated"),
        ("a.dat", dat_bytes(EVENTS)[:-3], "truncated"),
        ("a.dat", dat_bytes(EVENTS)[:45], "truncated"),
        ("a.mat", matlab_bytes(asl_arrays(EVENTS))[:-9], "truncated"),
        ("a.mat", matlab_bytes({"a": asl_arrays(EVENTS), "b": asl_arrays(EVENTS)}), "several arrays"),
        ("a.txt", "5 3\n" + ROWS, "line 1 has two numbers, but the events do not lie on a sensor of 5 by 3"),
        ("a.txt", "8 8\n" + ROWS + "1 2\n", "line 202 has no value for 'y'"),
        ("a.txt", "# t x y p\nnan 1 1 1\n" + ROWS, "line 2: expected a number"),
        ("a.txt", "t x y p\n1 2\n", "line 2 has no value for 'y'"),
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
