"""One table of signals, as programs, loggers and spreadsheets write it."""

import h5py
import numpy as np
import pytest

import fewfire as ff
from fewfire.data.formats.event_files import read_events

A, B = [0.5, -1.25, 2.0, 0.75], [10.5, 12.0, 9.25, 11.0]
ROWS = list(zip([0, 20, 40, 60], A, B, strict=True))
PLAIN = "time,a,b\n" + "".join(f"{t},{a},{b}\n" for t, a, b in ROWS)
RAW = {"signals": ["a", "b"], "signal_mean": [0, 0], "signal_deviation": [1, 1]}


def read(tmp_path, text, **changes):
    (file := tmp_path / "one.csv").write_text(text, encoding="utf-8")
    settings = ff.data.Settings.of("series", **RAW | {"time_column": "time"} | changes)
    return ff.data.encode(file, settings).T.tolist()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", "  "),
        PLAIN.replace(",", ";").replace(".", ","),
        "Logger 7, firmware 2.1\nrate,50\n\n" + PLAIN + "\n\n",
        "# " + PLAIN,
        PLAIN.replace("b\n", "b\nms,m/s^2,°C\n", 1),
        PLAIN.replace("b\n", "b\n[ms],(furlong),\n", 1),
        PLAIN.replace("\n", ",\n"),
        PLAIN.replace("\n40", "\n,,\n# paused\ntime,a,b\n40"),
        'B,note,"A",Time\n' + "".join(f'{b},"ok, fine",{a},2025-03-31T10:00:00.{t:03}\n' for t, a, b in ROWS),
    ],
)
def test_a_table_reads_alike_however_it_is_written(text, tmp_path):
    assert read(tmp_path, text) == [A, B]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("-1.25", "", "line 3 has no value for 'a'"),
        ("-1.25", "NaN", "line 3 has no value for 'a'"),
        ("0,0.5", "0,ERR", "line 2: expected a number for 'a', got 'ERR'"),
        ("9.25", "inf", "line 4: expected a finite number for 'b'"),
        ("9.25", "9,25", "line 4 has 4 values"),
        (",b", ",c", "has no column 'b' in its header, above line 2"),
        ("time,a,b", "b,a,b", "has 2 columns named 'b'"),
        ("\n60", "\n100", "line 5: 'time' goes from 40.0 to 100.0, a gap of 3 steps"),
        ("\n40", "\n10", "line 4: 'time' goes from 20.0 to 10.0, and should rise"),
        ("2.0,9.25", '"2.0,9.25', "quote never closed"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=rf"one\.csv: .*{message}"):
        read(tmp_path, PLAIN.replace(old, new, 1))


def test_an_empty_row_is_a_gap_where_no_clock_says_otherwise(tmp_path):
    with pytest.raises(ValueError, match="line 3 has no value for 'a'"):
        read(tmp_path, "a,b\n1,2\n,\n3,4\n")


def test_a_gap_is_filled_with_the_last_value_on_request(tmp_path):
    text = PLAIN.replace("-1.25", "").replace("\n60", "\n80")
    assert read(tmp_path, text, gaps="fill")[0] == [0.5, 0.5, 2, 2, 0.75]
    assert read(tmp_path, text, gaps="join")[0] == [0.5, 0.5, 2, 0.75]


def test_a_file_of_another_rate_is_refused(tmp_path):
    assert read(tmp_path, PLAIN, dt=0.02, time_unit="ms") == [A, B]
    with pytest.raises(ValueError, match=r"0\.02 apart in 'time', and dt is 0\.01"):
        read(tmp_path, PLAIN, dt=0.01, time_unit="ms")


@pytest.mark.parametrize("kind", ["matrix", "record", "npz", "hdf5", "hdf5 matrix"])
def test_arrays_read_as_the_text_does(kind, tmp_path):
    file, matrix = tmp_path / {"n": "one.npz", "h": "one.h5"}.get(kind[0], "one.npy"), np.array([A, B]).T
    if kind == "npz":
        np.savez(file, b=B, a=A, rate=[50])
    elif kind.startswith("hdf5"):
        with h5py.File(file, "w") as opened:
            if kind == "hdf5":
                opened["run/a"], opened["run/b"] = A, B
            else:
                opened.create_dataset("values", data=matrix).attrs["columns"] = ["a", "b"]
    else:
        np.save(file, matrix if kind == "matrix" else np.rec.fromarrays([B, A], names="b,a"))
    settings = ff.data.Settings.of("series", **RAW, columns=["a", "b"] * (kind == "matrix"))
    assert ff.data.encode(file, settings).T.tolist() == [A, B]


@pytest.mark.parametrize(
    ("header", "clock", "signals"),
    [("Time (s)", "Time (s)", "xT"), ("t_ms", "t_ms", "xT"), ("", "", "xT"), ("tick", "tick", "xT")],
)
def test_a_time_column_or_a_counter_is_no_signal_but_a_temperature_is(header, clock, signals, tmp_path):
    table = np.column_stack([np.arange(40), np.random.default_rng(0).normal(size=(40, 3))])
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header=f"{header},x,T,target", comments="")
    settings = ff.data.propose(tmp_path / "log.csv")
    assert (settings.signals, settings.targets) == (tuple(signals), ("target",))
    assert settings.time_column == (clock or "none")


@pytest.mark.parametrize("units", ["ms,px,px,-", "[ms],,,", "(milliseconds),pixel,pixel,0/1"])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_an_event_table_may_have_a_row_of_units(units, delimiter, tmp_path):
    (file := tmp_path / "events.csv").write_text(
        f"t,x,y,p\n{units}\n5,1,2,1\n9,3,4,0\n".replace(",", delimiter)
    )
    recording = read_events(file)
    assert (recording.unit, recording.t.tolist(), recording.y.tolist()) == ("ms", [5, 9], [2, 4])
