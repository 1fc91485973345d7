"""From raw input to outputs, front end included, in a stream and in C."""

import copy
import csv
import itertools

import numpy as np
import pytest
import soundfile
import torch

from fewfire import data
from fewfire.deploy import Stream, to_c
from tests.deploy import compiling, models
from tests.deploy.runs import DATA, NAMES, raw_of, run_of


def as_trained(name, folder):
    """The outputs for a file of the raw input, which is read and encoded as training data is."""
    run, raw = run_of(name), raw_of(name)
    if name.startswith("audio"):
        soundfile.write(file := folder / "raw.wav", raw, 8000)
    elif name == "camera":
        np.save(file := folder / "raw.npy", raw)
    else:
        with open(file := folder / "raw.csv", "w", newline="") as table:
            csv.writer(table).writerows([run.recipe.data.signals, *raw.tolist()])
    if name == "series":
        return run.predict(file)[0].numpy()
    return models.outputs(run.model, data.encode(file, run.recipe.data).to_dense().reshape(30, -1))


def fed(stream, chunks, name):
    found = [stream.feed(chunk) for chunk in chunks]
    if name == "camera":
        found.append(stream.feed([], until=raw_of(name).t[-1] + 1))
    return np.concatenate(found)


@pytest.mark.parametrize("name", DATA)
def test_a_stream_takes_raw_input_in_chunks_of_any_size(tmp_path, name):
    stream, raw, expected = Stream(run_of(name)), raw_of(name), as_trained(name, tmp_path)
    for edges in [], [0, 1, 2, 2, 9, 20, 21, 100, 1000], range(1, len(raw), 7):
        models.assert_equal(found := fed(stream, np.split(raw, edges), name), expected)
        assert found.dtype == np.float32
        stream.reset()


@pytest.mark.parametrize("name", ["audio-spikes", "camera", "series-spikes"])
def test_a_copy_holds_the_front_ends_state_and_a_refused_chunk_changes_none(name):
    stream, raw = Stream(run_of(name)), raw_of(name)
    first, rest = np.array_split(raw, 2)
    stream.feed(first)
    twin = copy.deepcopy(stream)
    if name == "camera":
        wrong = {"in the order of time": raw, "outside the sensor": rest.copy(), "limit": rest.copy()}
        wrong["outside the sensor"].x[-1], wrong["limit"].t[-1] = 7, 2 * rest.t[-1]
    else:
        wrong = {"finite": np.concatenate([rest, np.nan * rest]), r"\[.*3\]": np.zeros((200, 3))}
    for cause, chunk in wrong.items():
        with pytest.raises(ValueError, match=cause):
            stream.feed(chunk)
    assert (fed(stream, [rest], name) == fed(twin, [rest], name)).all()


def test_other_forms_of_raw_input():
    audio, camera, series = (Stream(run_of(name)) for name in ("audio", "camera", "series"))
    sound, events, rows = (raw_of(name) for name in ("audio", "camera", "series"))
    in_nanoseconds = {
        "t_ns": (events.t - events.t[0]) * 1000,
        "x": events.x,
        "y": events.y,
        "p": events.p * 2 - 1,
    }
    for stream, usual, other in [
        (audio, sound, (sound / 32768)[:, None].tolist()),
        (camera, events, in_nanoseconds),
        (series, rows, {"t": rows[:, 0], NAMES[0]: rows[:, 1], "p": rows[:, 0]}),
    ]:
        assert (copy.deepcopy(stream).feed(usual) == stream.feed(other)).all()
    with pytest.raises(TypeError, match="int16, got int32"):
        audio.feed(sound.astype(np.int32))
    with pytest.raises(TypeError, match="structured array"):
        camera.feed(np.zeros((5, 4)))
    with pytest.raises(ValueError, match="in ns, as before"):
        camera.feed(events)
    with pytest.raises(ValueError, match="time_unit"):
        Stream(run_of("camera", time_unit="")).feed(events)
    assert len(Stream(run_of("camera", time_unit=""), time_unit="us").feed(events)) == 29
    with pytest.raises(ValueError, match="made from a run"):
        Stream(run_of("audio").model).feed(sound)


DRIVERS = {
    "audio": "short x; while (READ(x)) if (NAME_hear(&s, x / 32768.0f, y)) WRITE(y);",
    "series": "double x[2]; while (READ(x)) { NAME_measure(&s, x, y); WRITE(y); }",
    "camera": """int x[3]; if (NAME_event(&s, 7, 0, 0) || NAME_event(&s, 0, -1, 0)) return 1;
        while (READ(x))
            if (x[0] < 0) { NAME_advance(&s, y); WRITE(y); } else NAME_event(&s, x[0], x[1], x[2]);""",
}
PROGRAM = """#include <stdio.h>
#define READ(x) fread(&x, sizeof x, 1, stdin)
#define WRITE(y) fwrite(y, sizeof y, 1, stdout)
#define main own_main
#include "main.c"
#undef main
int main(int argc, char **argv) {
    static model_state s; float y[MODEL_OUTPUTS];
    if (argc == 1) return own_main();
    if (argv[1][0] == 'n') { for (int i = 0; i < MODEL_NAMES; i++) printf("%s|", model_names[i]); return 0; }
    model_init(&s);
    { DRIVER }
    return 0;
}
"""


@pytest.mark.parametrize("name", DATA)
def test_the_c_takes_raw_input_and_passes_its_own_test(tmp_path, name):
    run, raw = run_of(name), raw_of(name)
    to_c(run, tmp_path)
    driver = DRIVERS[name.partition("-")[0]].replace("NAME", "model")
    (tmp_path / "run.c").write_text(PROGRAM.replace("DRIVER", driver))
    program = compiling.build(tmp_path, "run.c", "model.c")
    assert program().startswith(b"passed: 24 steps")
    assert program("names").decode() == "|".join(run.task.setup.names) + "|"
    if name == "camera":
        steps = [
            [[e.x, e.y, e.p] for e in raw[(raw.t - raw.t[0]) // 4100 == k]] + [[-1] * 3] for k in range(30)
        ]
        raw = np.array(list(itertools.chain(*steps)), np.int32)
    found = np.frombuffer(program("raw", given=raw.tobytes()), np.float32)
    models.assert_equal(found.reshape(30, -1), as_trained(name, tmp_path))


def test_an_encoding_that_needs_the_whole_clip_leaves_the_model_alone_and_says_so(tmp_path):
    run = run_of("audio", normalize=True)
    stream, frame = Stream(run), torch.ones(1, 10)
    np.testing.assert_allclose(stream.step(frame[0]), models.outputs(run.model, frame)[0], atol=1e-5)
    with pytest.raises(ValueError, match=r"data\.normalize = false"):
        stream.feed(raw_of("audio"))
    with pytest.warns(UserWarning, match=r"only the model.*data\.normalize"):
        to_c(run, tmp_path)
    assert "model_hear" not in (tmp_path / "model.h").read_text()
    source = tmp_path / "model.c"
    assert compiling.build(tmp_path, "main.c", "model.c")().startswith(b"passed")
    source.write_text(source.read_text().replace("tanhf(", "sinf("))
    with pytest.raises(AssertionError, match="failed: output"):
        compiling.build(tmp_path, "main.c", "model.c")()
