"""The built-in recipes, briefly: on real data, or on files written to the format."""

import pytest

from fewfire.training import train
from tests.data import writers

SMALL = {"epochs": 1, "backend": "reference", "hidden": [16, 16]}


def write_heidelberg(folder, name):
    events = [writers.random_events(seed, count=3000, side=700) for seed in range(12)]
    times, units = [e["t"] / 1e6 for e in events], [e["x"] for e in events]
    for part in ("train", "test", *(["valid"] if name == "ssc" else [])):
        writers.write_heidelberg(folder / f"{name}_{part}.h5", times, units, [0, 1] * 6)


def write_gestures(folder, _):
    events = writers.random_events(side=128, count=40_000, duration=2_400_000)
    spans = [f"{1 + k % 2},{k * 200_000},{(k + 1) * 200_000}" for k in range(12)]
    for part in ("train", "test"):
        writers.write(folder / f"trials_to_{part}.txt", f"{part}.aedat\n")
        writers.write(folder / f"{part}.aedat", writers.aedat_bytes(writers.aedat_packet(events)))
        writers.write(folder / f"{part}_labels.csv", "\n".join(["class,startTime_usec,endTime_usec", *spans]))


def write_sentences(folder, _):
    for part in ("train", "valid", "test"):
        rows = ["path,transcription,action,object,location"]
        for k in range(12):
            writers.write_tone(folder / f"wavs/{part}{k}.wav", frequency=300 + 900 * (k % 2))
            rows.append(f"wavs/{part}{k}.wav,words,{('increase', 'decrease')[k % 2]},heat,none")
        writers.write(folder / f"data/{part}_data.csv", "\n".join(rows))


WRITERS = {
    "shd": write_heidelberg,
    "ssc": write_heidelberg,
    "shd-delays": write_heidelberg,
    "ssc-delays": write_heidelberg,
    "dvs-gesture": write_gestures,
    "fluent": write_sentences,
}


@pytest.mark.filterwarnings("ignore:cropped")
@pytest.mark.parametrize("name", WRITERS)
def test_a_recipe_trains_on_its_native_files(name, tmp_path):
    WRITERS[name](tmp_path / "data", name.removesuffix("-delays"))
    run = train(name, tmp_path / "run", changes=SMALL | {"path": tmp_path / "data", "steps": 14})
    assert run.metrics["samples"]["test"] == 12
    assert ("IBM" in run.metrics.get("edition", "")) == name.startswith("dvs-gesture")
    assert all(rate > 0 for rate in run.metrics["history"][0]["firing_rates"].values())


@pytest.mark.realdata
def test_two_real_digits_are_learnt_and_a_recording_is_recognised(real_data, tmp_path):
    changes = {"path": real_data, "classes": ["0", "1"], "epochs": 2, "hidden": [32], "rate_penalty": 0}
    run = train("nmnist", tmp_path, changes=changes)
    assert run.metrics["test_accuracy"] >= 0.9
    assert run.predict(min((real_data / "nmnist/Test/1").iterdir())).argmax() == 1
