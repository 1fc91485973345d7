import sys

import numpy as np
import pytest
import soundfile
import torch

from fewfire.data import Settings, encode
from tests.data.writers import tone, write, write_tone

DECIBELS = Settings.of("speech-commands", mean=0, deviation=1, floor=-50)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 8000, "PCM_16", 1),
        ("a.wav", 44100, "PCM_24", 2),
        ("a.wav", 22050, "PCM_U8", 1),
        ("a.wav", 96000, "DOUBLE", 6),
        ("é à.WAV", 16001, "PCM_32", 1),
        ("a.flac", 48000, "PCM_24", 2),
        ("a.aiff", 11025, "PCM_16", 1),
        ("a.ogg", 44100, "VORBIS", 2),
        ("a.mp3", 44100, "MPEG_LAYER_III", 1),
    ],
)
def test_any_rate_width_channels_and_container_give_the_same_bands(tmp_path, name, rate, subtype, channels):
    expected = encode(write_tone(tmp_path / "clean.wav"), DECIBELS)
    wave = tone(rate=rate) + (2**-8 if subtype == "PCM_U8" else 0)  # The writer rounds down.
    soundfile.write(tmp_path / name, np.tile(wave[:, None], channels), rate, subtype)
    torch.testing.assert_close(encode(tmp_path / name, DECIBELS), expected, atol=1, rtol=0)


def write_with_ffmpeg(path, codec, **options):
    av = pytest.importorskip("av")
    frame = av.AudioFrame.from_ndarray(np.tile(tone(440, 48000, 1).astype("f4"), (2, 1)), "fltp", "stereo")
    frame.sample_rate, frame.pts = 48000, 0
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=48000)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus")])
def test_phone_and_browser_recordings(tmp_path, monkeypatch, name, codec):
    path = write_with_ffmpeg(tmp_path / name, codec)
    expected = encode(write_tone(tmp_path / "clean.wav", seconds=1), DECIBELS)
    torch.testing.assert_close(encode(path, DECIBELS)[:60], expected[:60], atol=1, rtol=0)
    with pytest.raises(ValueError, match="truncated"):
        encode(write(tmp_path / f"cut {name}", path.read_bytes()[: path.stat().st_size // 2]), DECIBELS)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"fewfire\[audio\]"):
        encode(path, DECIBELS)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "aiff", "au", "caf", "w64", "rf64", "nist"])
def test_a_truncated_file_is_named(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 32000), 16000)
    assert len(encode(path, DECIBELS)) == 122
    write(path, path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=rf"cut\.{suffix}: is truncated"):
        encode(path, DECIBELS)


def test_a_streamed_wav_has_no_length_and_is_whole(tmp_path):
    path = write_tone(tmp_path / "a.wav")
    raw = path.read_bytes()
    streamed = write(tmp_path / "b.wav", raw[:4] + b"\xff" * 4 + raw[8:40] + b"\xff" * 4 + raw[44:])
    assert torch.equal(encode(streamed, DECIBELS), encode(path, DECIBELS))


def test_files_without_sound_are_named(tmp_path):
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), 16000, "FLOAT")
    write(tmp_path / "empty.wav", b"")
    write(tmp_path / "page.wav", "<html>Not found</html>")
    causes = {"none": "no audio", "nan": "not finite", "empty": "empty", "page": "not audio", "x": "No such"}
    for name, cause in causes.items():
        with pytest.raises((ValueError, FileNotFoundError), match=rf"{name}\.wav: .*{cause}"):
            encode(tmp_path / f"{name}.wav", DECIBELS)
