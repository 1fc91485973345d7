"""A spotter from the folder to its reports."""

import dataclasses
import io
import json
import os
import queue
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from fewfire import deploy
from fewfire.cli import main
from fewfire.training import Recipe, load_run, train
from fewfire.training.report import page
from tests.training import words

# The first word begins with the sound, and the last ends with it.
SCRIPT = {0.4: "rise", 3: "flat", 5: "fall", 6.2: "fall", 9: "low", 20: "rise", 24: "fall"}
KEYWORDS = [(pytest.approx(end, abs=0.35), word) for end, word in SCRIPT.items() if word in ("rise", "fall")]


def pcm(wave):
    return (wave * 2**15).round().astype("<i2").tobytes()


def piped(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))


def test_it_hits_keywords_and_nothing_else(spotter, fewfire):
    metrics = spotter.metrics
    assert metrics["test_hits"] > 0.9 and metrics["test_other_words"] < 0.2
    assert metrics["test_noise_alarms"] == 0 and abs(metrics["test_delay"]) < 0.3
    assert len({len(values) for values in metrics["curve"].values()}) == 1
    again = json.loads(fewfire("eval", spotter.folder, "--json"))
    assert again["test_hits"] == metrics["test_hits"] and again["curve"] == metrics["curve"]
    assert "reported" in fewfire("eval", spotter.folder, "--split", "all", "--data", spotter.recipe.path)


def test_validation_chooses_the_threshold_and_the_model_keeps_it(spotter):
    chosen = spotter.metrics["history"][spotter.metrics["best_epoch"] - 1]["validation_threshold"]
    assert load_run(spotter.folder).task.threshold == spotter.metrics["test_threshold"] == chosen
    assert Recipe.read(spotter.folder / "recipe.toml").task.threshold == 0  # The next run chooses anew.


def test_an_interrupted_run_can_listen_and_resumes_exactly(recipe, tmp_path, reports):
    short = recipe.replace({"epochs": 2, "scenes": 16})

    def stop(entry):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(short, tmp_path / "cut", callback=stop)
    assert load_run(tmp_path / "cut").task.detector.threshold > 0
    resumed = train(short, tmp_path / "cut", resume=True)
    assert "hits against false alarms an hour" in (resumed.folder / "report.html").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "render", lambda *_: "")
        straight = train(short, tmp_path / "whole", changes={"task.threshold": 0.37})
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert straight.metrics["test_threshold"] == 0.37


@pytest.mark.parametrize("rate", [8000, 22050])
def test_listening_finds_each_keyword_wherever_it_lies(spotter, fewfire, tmp_path, rate):
    file = words.save(tmp_path / "long.flac", words.spoken(SCRIPT, 24, rate), rate)
    lines = [json.loads(line) for line in fewfire("listen", spotter.folder, file, "--json").splitlines()]
    assert [(line["time"], line["class"]) for line in lines] == KEYWORDS
    assert list(lines[0]) == ["time", "class", "score"] and lines[-1]["time"] <= 24
    assert fewfire("listen", spotter.folder, file, "--threshold", 1) == ""


def test_silence_gives_no_report(spotter, tmp_path):
    assert list(spotter.listen(words.save(tmp_path / "silence.wav", np.zeros(30 * words.RATE)))) == []


def test_a_stream_gives_what_the_trained_model_does(spotter, tmp_path):
    wave = words.spoken(SCRIPT, 24).astype(np.float32)
    (probabilities,) = spotter.predict([words.save(tmp_path / "long.wav", wave)])
    outputs = deploy.Stream(spotter).feed(np.frombuffer(pcm(wave), "<i2"))
    # Rounding can send a change one step earlier, which moves the outputs by a little for a while.
    assert (torch.from_numpy(outputs).softmax(1) - probabilities).abs().mean() < 0.005


def test_pipes_give_what_the_file_does(spotter, fewfire, tmp_path, monkeypatch):
    samples = np.frombuffer(pcm(words.spoken(SCRIPT, 24, 16000)), "<i2")
    file = words.save(tmp_path / "stereo.wav", np.stack([samples, samples], 1), 16000)
    expected = fewfire("listen", spotter.folder, file)
    assert [line.split("\t")[1] for line in expected.splitlines()] == [word for _, word in KEYWORDS]
    piped(monkeypatch, file.read_bytes())
    assert fewfire("listen", spotter.folder, "-") == expected
    piped(monkeypatch, samples.tobytes())
    assert fewfire("listen", spotter.folder, "-", "--rate", 16000) == expected
    (tmp_path / "bare.raw").write_bytes(samples.tobytes())
    assert fewfire("listen", spotter.folder, "bare.raw", "--rate", 16000) == expected


def test_a_report_comes_while_the_pipe_is_open(spotter, monkeypatch):
    reading, writing = os.pipe()
    heard, content = queue.Queue(), pcm(words.spoken({1: "rise"}, 1.5))
    with open(reading) as source:
        monkeypatch.setattr(sys, "stdin", source)
        listener = threading.Thread(target=lambda: [heard.put(report) for report in spotter.listen("-")])
        listener.start()
        with open(writing, "wb", buffering=0) as sink:
            for start in range(0, len(content), 1001):  # Every other piece ends within a sample.
                sink.write(content[start : start + 1001])
            assert heard.get(timeout=120).name == "rise"
        listener.join()


def test_memory_does_not_grow_with_the_file(spotter, tmp_path):
    peaks = []
    for seconds in 30, 30, 300:
        file = words.save(tmp_path / "noise.wav", words.hiss(seconds, np.random.default_rng(0), 11025), 11025)
        tracemalloc.start()
        assert list(spotter.listen(file)) == []
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_ctrl_c_ends_it_quietly(spotter, monkeypatch, capsys):
    class Interrupted(io.BytesIO):
        def readinto(self, buffer):
            if not (count := super().readinto(buffer)):
                raise KeyboardInterrupt
            return count

    content = Interrupted(pcm(words.spoken({1: "fall"}, 2)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(content)))
    assert main(["listen", str(spotter.folder), "-"]) == 130
    out, error = capsys.readouterr()
    assert "fall" in out and error == ""


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "the standard input: holds no audio"),
        (b"fLaC" + bytes(100), [], "holds FLAC, and a pipe takes 16-bit samples"),
        (b"RIFF" + bytes(100), [], "holds WAV that is not plain 16-bit"),
        (bytes(100), ["--rate", 16], "a sample rate of 16 Hz"),
        (bytes(100), ["--threshold", 80], "above 0 and at most 1"),
    ],
    ids=["empty", "flac", "wav", "rate", "threshold"],
)
def test_bad_input_is_named(spotter, fewfire, monkeypatch, content, options, message):
    piped(monkeypatch, content)
    assert message in fewfire("listen", spotter.folder, "-", *options, fails=True)


def test_only_a_spotter_listens(spotter):
    run = dataclasses.replace(spotter, recipe=Recipe.read("speech-commands"))
    with pytest.raises(ValueError, match="only a spotter can listen"):
        run.listen("-")


def test_a_recipe_for_own_words_moves_with_its_folders(fewfire, tmp_path):
    words.write(tmp_path / "a")
    folders = ["--set", "data.background=a/noise", "--set", "data.other=a/other"]
    out = fewfire("recipe", "a/words", "--out", "a/mine.toml", "--set", "task.kind=spot", *folders)
    assert "to report fall, rise" in out
    (tmp_path / "a").rename(tmp_path / "b")
    settings = Recipe.read("b/mine.toml").data
    assert (settings.background, settings.other) == (str(tmp_path / "b/noise"), str(tmp_path / "b/other"))
    assert (settings.sample_rate, settings.normalize) == (words.RATE, False)


def test_a_spotter_that_could_never_listen_is_not_trained(recipe, tmp_path):
    with pytest.raises(ValueError, match="set bidirectional = false"):
        train(recipe, tmp_path, changes={"cell": "lif", "bidirectional": True})


def test_a_spotter_of_version_1_with_a_convolution_a_norm_and_delays_predicts_as_it_did(tmp_path):
    saved = Path(__file__).parents[1] / "runs" / "version1-spotter"
    run = load_run(saved, backend="reference")
    (predicted,) = run.predict(words.save(tmp_path / "rise.wav", words.spoken({0.6: "rise"}, 1)))
    np.testing.assert_allclose(predicted, np.loadtxt(saved / "predicted.txt"), rtol=0, atol=1e-4)
    assert run.task.detector.threshold == 0.36
