"""A client's file becomes samples or a clear error, and a window's tokens become segments."""

import asyncio
import random
import shutil
import subprocess

import numpy as np
import pytest

from mlx_console.backend.audio import decoding, formats, recording
from mlx_console.backend.audio.recording import Recording
from mlx_console.backend.errors import BadRequest, QueueFull
from mlx_console.backend.worker.speech import loudness, segments
from support.speech import DATA, RATE, silence, spoken, wav

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
WAV = (DATA / "window.wav").read_bytes()


def decoded(data):
    found = asyncio.run(Recording.of(data, ""))
    try:
        return np.frombuffer(found.window_from(0), "<i2") / 32_768, found.is_damaged
    finally:
        found.close()


def likeness(samples):
    """To the sentence, whatever delay a codec has added."""
    size = 1 << 17
    overlaps = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(spoken(), size).conj())
    return overlaps.max() / np.linalg.norm(samples) / np.linalg.norm(spoken())


@pytest.mark.parametrize(
    "form",
    [
        {"rate": 8000},
        {"rate": 44_100, "channels": 2, "bits": 24},
        {"channels": 3},
        {"rate": 48_000, "channels": 6},
        {"rate": 48_000, "bits": 32, "is_float": True},
        {"bits": 64, "is_float": True},
        "mp3",
        pytest.param("webm", marks=needs_ffmpeg),
        pytest.param("m4a", marks=needs_ffmpeg),
    ],
    ids=str,
)
def test_every_form_gives_the_same_sound(form):
    is_file = isinstance(form, str)
    data = (DATA / f"window.{form}").read_bytes() if is_file else wav(spoken(), **form)
    samples, is_damaged = decoded(data)
    assert len(samples) == pytest.approx(len(spoken()), abs=RATE / 5)
    assert likeness(samples) > 0.9
    assert not is_damaged


def test_a_wav_that_was_written_to_a_pipe_is_whole_and_one_that_was_cut_is_not():
    unknown = b"\xff\xff\xff\xff"
    samples, is_damaged = decoded(WAV[:4] + unknown + WAV[8:40] + unknown + WAV[44:])
    assert (len(samples), is_damaged) == (len(spoken()), False)
    samples, is_damaged = decoded(WAV[: 44 + 2 * RATE])
    assert (len(samples), is_damaged) == (RATE, True)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (WAV[:44], "no audio"),
        (b"fLaC" + random.Random(0).randbytes(5000), "damaged"),
        (b"<html>", "not audio"),
        (f"ffconcat version 1.0\nfile {DATA}/window.wav".encode(), "not audio"),
        (f"#EXTM3U\n#EXTINF:3,\n{DATA}/window.mp3".encode(), "not audio"),
        ((DATA / "five_hours.flac").read_bytes(), "longer than 4 hours"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_cause(data, reason):
    with pytest.raises(BadRequest, match=f"^file: .*{reason}"):
        decoded(data)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["note.opus", "note.oga", "note.mpg", "note.aac"])
def test_a_seek_tells_a_long_file_from_a_short_one(tmp_path, monkeypatch, name):
    file = tmp_path / name
    subprocess.run(["ffmpeg", "-i", DATA / "window.wav", "-ar", "48000", file], check=True)
    data, found = file.read_bytes(), formats.recognise(file.read_bytes())
    monkeypatch.setattr(decoding, "LEAST_BYTES_TO_SEEK", 0)
    assert decoding.decode(data, found, "ffmpeg", str(file)) is False
    monkeypatch.setattr(decoding, "MAX_SECONDS", 2)
    with pytest.raises(BadRequest, match="longer than"):
        decoding.decode(data, found, "ffmpeg", str(file))


@needs_ffmpeg
def test_what_ffmpeg_cannot_read_is_refused_in_its_words():
    with pytest.raises(BadRequest, match=r"MP4 file is damaged.*moov atom"):
        decoded((DATA / "window.m4a").read_bytes()[:5000])


@pytest.mark.parametrize(("suffix", "name"), [("webm", "WebM"), ("m4a", "MP4")])
def test_a_format_that_needs_ffmpeg_says_so(monkeypatch, suffix, name):
    monkeypatch.setattr(shutil, "which", lambda *arguments, **options: None)
    with pytest.raises(BadRequest, match=f"{name} audio needs ffmpeg") as raised:
        decoded((DATA / f"window.{suffix}").read_bytes())
    assert raised.value.code == "ffmpeg_missing"


def test_decoding_stops_at_the_limit_whatever_the_file_says(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 2 * RATE)
    target = tmp_path / "samples"
    target.touch()
    with pytest.raises(BadRequest, match="longer than"):
        decoding.decode(WAV, formats.recognise(WAV), None, str(target))
    assert target.stat().st_size <= 2 * RATE


def test_the_audio_that_waits_is_limited(monkeypatch):
    monkeypatch.setattr(recording, "TOTAL_BYTES", 1.5 * len(WAV))
    first = asyncio.run(Recording.of(WAV, ""))
    with pytest.raises(QueueFull):
        decoded(WAV)
    first.close()
    assert len(decoded(WAV)[0]) == len(spoken())


FIRST_TIMESTAMP = 1000


@pytest.mark.parametrize(
    ("written", "seconds", "spans", "done"),
    [
        ("0 a 5 6 b 20", 30, [(0, 5), (6, 20)], 30),
        ("0 a 5 6 b 20 20", 30, [(0, 5), (6, 20)], 20),
        ("0 a 5 6 b", 30, [(0, 5)], 5),
        ("0 a", 30, [(0, 30)], 30),
        ("0 a 9", 4, [(0, 4)], 4),
        ("0 a 3.5 3.5", 4, [(0, 3.5)], 4),
        ("0 a 0.5 0.5 b", 30, [(0, 0.5), (0.5, 30)], 30),
        ("", 30, [], 30),
    ],
)
def test_the_next_window_begins_where_a_sentence_was_cut_off(written, seconds, spans, done):
    tokens = [1 if w.isalpha() else FIRST_TIMESTAMP + int(50 * float(w)) for w in written.split()]
    found, samples = segments.split(tokens, FIRST_TIMESTAMP, seconds * RATE)
    assert [(span.start / RATE, span.end / RATE) for span in found] == spans
    assert samples / RATE == done


def test_quiet_or_noisy_speech_is_taken_neither_for_silence_nor_for_noise():
    noise = np.random.default_rng(0).normal(0, spoken().std(), len(spoken()))
    assert loudness.is_steady(noise * 32_768)
    assert not loudness.is_steady((spoken() + noise / 2) * 32_768)
    assert loudness.silence_to_skip(spoken() * 300) == 0
    assert loudness.silence_to_skip(silence(3)) == 3 * RATE
