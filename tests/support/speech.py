"""Audio files, and whisper-tiny in the layouts that conversions have."""

import json
import re
import shutil
import struct
import wave

import numpy as np

from mlx_console.backend.home import PROJECT

DATA = PROJECT / "tests/data"
SENTENCE = "please open the window and turn on the light"
RATE = 16_000


def words(text):
    return " ".join(re.findall(r"[a-z']+", text.lower()))


def spoken():
    """The sentence, between -1 and 1."""
    with wave.open(str(DATA / "window.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32_768


def silence(seconds):
    return np.zeros(int(seconds * RATE))


def wav(samples, rate=RATE, channels=1, bits=16, is_float=False):
    times = np.arange(len(samples) * rate // RATE) * RATE / rate
    frames = np.repeat(np.interp(times, np.arange(len(samples)), samples), channels)
    if is_float:
        data = frames.astype(f"<f{bits // 8}").tobytes()
    else:
        whole = (frames * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)
        data = whole[:, 4 - bits // 8 :].tobytes()
    frame = channels * bits // 8
    form = struct.pack("<HHIIHH", 3 if is_float else 1, channels, rate, rate * frame, frame, bits)
    chunks = b"WAVEfmt \x10\0\0\0" + form + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(chunks)) + chunks


def convert(source, folder, weights_name, bits=None):
    """As mlx-examples converts one: other names for its sizes and weights, and no tokenizer."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_audio.stt.models.whisper import whisper

    sizes = whisper.ModelDimensions.from_dict(json.loads((source / "config.json").read_text()))
    model = whisper.Model(sizes)
    model.load_weights(list(model.sanitize(mx.load(str(source / "model.safetensors"))).items()))
    config = vars(sizes) | {"model_type": "whisper"}
    if bits:
        config["quantization"] = {"group_size": 64, "bits": bits}
        nn.quantize(model, 64, bits)
    weights = dict(tree_flatten(model.parameters())) | {"alignment_heads": model.alignment_heads}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    if weights_name.endswith(".npz"):
        mx.savez(str(folder / weights_name), **weights)
    else:
        mx.save_safetensors(str(folder / weights_name), weights)


def add_tokenizer(source, folder):
    shutil.copy(source / "tokenizer.json", folder)
