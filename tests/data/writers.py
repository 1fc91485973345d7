"""Writes small files in the formats that the readers take."""

import io
import struct

import h5py
import numpy as np
import scipy.io
import soundfile

EVENT = np.dtype([("t", "i8"), ("x", "i2"), ("y", "i2"), ("p", "i1")])


def random_events(seed=0, count=200, side=8, duration=100_000):
    random = np.random.default_rng(seed)
    events = np.zeros(count, EVENT)
    events["t"] = np.sort(random.integers(0, duration, count))
    for name, limit in (("x", side), ("y", side), ("p", 2)):
        events[name] = random.integers(0, limit, count)
    return events


def counted(events, side, dt, steps=None, t0=0):
    """The frames of camera events, by a plain loop."""
    frames = np.zeros((steps or (events["t"].max() - t0) // dt + 1, 2, side, side))
    for t, x, y, p in events[["t", "x", "y", "p"]].tolist():
        if 0 <= (t - t0) // dt < len(frames):
            frames[(t - t0) // dt, int(p), y, x] += 1
    return frames.reshape(len(frames), -1)


def frames_of(sample):
    return sample.to_dense()[:, 0].numpy()


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def tone(frequency=440, rate=16000, seconds=0.2):
    times = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * frequency * times) * np.sin(np.pi * times / seconds) ** 2


def write_tone(path, frequency=440, rate=16000, seconds=0.2, **options):
    soundfile.write(write(path, b""), tone(frequency, rate, seconds), rate, **options)
    return path


def write_array(path, array):
    with open(write(path, b""), "wb") as file:
        np.save(file, array)
    return path


def nmnist_bytes(events):
    return b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for t, x, y, p in events.tolist())


def aedat_packet(events, overflow=0, valid=1, spare=0):
    header = struct.pack("<HHIIIIII", 1, 0, 8, 4, overflow, len(events) + spare, len(events), len(events))
    body = [struct.pack("<II", x << 17 | y << 2 | p << 1 | valid, t) for t, x, y, p in events.tolist()]
    return header + b"".join(body) + bytes(8 * spare)


def aedat_bytes(*packets):
    return b"#!AER-DAT3.1\r\n#Format: RAW\r\n#Source 1: DVS128\r\n#!END-HEADER\r\n" + b"".join(packets)


def aedat2_bytes(records, chip="", note="This is a raw AE data file - do not edit"):
    """From (address, time) pairs."""
    lines = ["#!AER-DAT2.0", f"# {note}", *([f"# AEChip: {chip}"] if chip else []), ""]
    return "\r\n".join(lines).encode() + b"".join(struct.pack(">II", a, t % 2**32) for a, t in records)


def dvs128_records(events):
    return [(y << 8 | x << 1 | p, t) for t, x, y, p in events.tolist()]


def davis_records(events):
    return [(y << 22 | x << 12 | p << 11, t) for t, x, y, p in events.tolist()]


def dat_bytes(events, header="% Data file containing Event2d events.\n% Version 2\n", kind=0):
    words = (struct.pack("<II", t % 2**32, p << 28 | y << 14 | x) for t, x, y, p in events.tolist())
    return header.encode() + bytes([kind, 8]) + b"".join(words)


def matlab_bytes(arrays, **options):
    scipy.io.savemat(file := io.BytesIO(), arrays, **{"oned_as": "column"} | options)
    return file.getvalue()


def asl_arrays(events):
    return {"ts": events["t"].astype("i4"), "x": events["x"], "y": events["y"], "pol": events["p"] == 1}


def csv_text(events, header="t,x,y,p"):
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in events.tolist())])


def write_heidelberg(path, times, units, labels, keys=None):
    with h5py.File(write(path, b""), "w") as file:
        for name, rows, dtype in (("times", times, np.float16), ("units", units, np.uint16)):
            column = file.create_dataset(f"spikes/{name}", (len(rows),), h5py.vlen_dtype(dtype))
            for index, row in enumerate(rows):
                column[index] = np.array(row, dtype)
        file["labels"] = np.array(labels, np.uint16)
        if keys:
            file["extra/keys"] = np.array(keys, "S")
    return path
