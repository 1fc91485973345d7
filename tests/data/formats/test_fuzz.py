"""A damaged file gives a sample or an error that names it, and nothing else."""

import io
import os
import random
import warnings

import numpy as np
import pytest

from fewfire.data import Settings, encode, load_examples
from fewfire.data._files import naming
from fewfire.data.sources.gesture import read_labels
from tests.data.writers import (
    aedat2_bytes,
    aedat_bytes,
    aedat_packet,
    asl_arrays,
    csv_text,
    dat_bytes,
    davis_records,
    matlab_bytes,
    nmnist_bytes,
    random_events,
    write,
)

ROUNDS = int(os.environ.get("FEWFIRE_FUZZ_ROUNDS", "60"))
EVENTS = random_events(count=6)
SETTINGS = Settings.of("events", sensor=[8, 8, 2], time_unit="us", dt=10)
HEADLESS = Settings.of(**SETTINGS.to_dict() | {"columns": list("txyp"), "steps": 5})
TOKENS = [
    *(bytes([byte]) for byte in b'\0\xff\x80\n\r\t ,;."#-/\\'),
    *(
        b"9" * 25,
        b"9" * 5000,
        b"1e999",
        b"1e300",
        b"-9223372036854775808",
        b"nan",
        b"\xff" * 4,
        "٣²".encode(),
    ),
]


def saved(save, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def mutated(raw, chance):
    raw = bytearray(raw)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(raw) + 1)
        token = chance.choice(
            [chance.choice(TOKENS), chance.randbytes(1), raw[chance.randrange(start + 1) : start]]
        )
        raw[start : start + chance.choice([0, 1, len(token), len(token), 30])] = token * chance.randint(0, 1)
    return bytes(raw)


def read(path):
    if path.name == "listing.csv":
        return load_examples(path, SETTINGS)
    if path.name == "labels.csv":
        with naming(path):
            return read_labels(path)
    return encode(path, HEADLESS if path.suffix == ".txt" else SETTINGS)


SEEDS = {
    "a.bin": nmnist_bytes(EVENTS),
    "a.aedat": aedat_bytes(aedat_packet(EVENTS[:3]), aedat_packet(EVENTS[3:])),
    "b.aedat": aedat2_bytes(davis_records(EVENTS)),
    "a.dat": dat_bytes(EVENTS, "% Version 2\n% Width 8\n% Height 8\n% T0 5\n"),
    "a.mat": matlab_bytes({"TD": asl_arrays(EVENTS)}),
    "b.mat": matlab_bytes(asl_arrays(EVENTS), do_compression=True),
    "b.tsv": csv_text(EVENTS, "# time (us), x, y and polarity\n8 8").replace(",", "\t").encode(),
    "b.npy": saved(np.save, arr=np.ones((2, 2, 8, 8), np.uint8)),
    "a.csv": csv_text(EVENTS).encode(),
    "b.csv": b'Title\nTime [ms];x;y;p\n0,5;1;2;true\n"1.234,25";3;4;false\n',
    "a.txt": csv_text(EVENTS, "").replace(",", " ").encode(),
    "a.npy": saved(np.save, arr=EVENTS),
    "a.npz": saved(np.savez_compressed, events=EVENTS),
    "listing.csv": b"path,label,split\nx/1.bin,a,train\nx/2.bin,b,test\n",
    "labels.csv": b"class,startTime_usec,endTime_usec\n1,5,90\n11,100,200\n",
}


@pytest.mark.parametrize("name", SEEDS)
def test_damaged_files(tmp_path, name):
    for clip in "12":
        write(tmp_path / f"x/{clip}.bin", nmnist_bytes(EVENTS))
    assert len(read(write(tmp_path / name, SEEDS[name]))) > 0
    chance, failures = random.Random(name), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", RuntimeWarning)
        for _ in range(ROUNDS):
            contents = mutated(SEEDS[name], chance)
            try:
                read(write(tmp_path / name, contents))
            except Exception as error:
                if not isinstance(error, ValueError | OSError | ImportError) or str(tmp_path) not in str(
                    error
                ):
                    failures[repr(error)[:80]] = contents[:200]
    assert failures == {}
