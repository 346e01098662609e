"""Find silence and steady noise, for which Whisper makes up words."""

from typing import Any

import numpy as np

from ...wire.speech import SAMPLE_RATE

# About -66 dB.
SILENT_PEAK = 16
# Whisper has its first segment begin within this much of a window's start.
LONGEST_LEAD = SAMPLE_RATE
KEPT_LEAD = SAMPLE_RATE // 4
FRAME_SAMPLES = SAMPLE_RATE // 10
LOWEST_VOICE_HERTZ = 200
HIGHEST_VOICE_HERTZ = 3000
# Speech rises further than this above its pauses, in power.
MOST_STEADY_RATIO = 2


def silence_to_skip(samples: Any) -> int:
    """At the start, in samples."""
    sounding = np.flatnonzero((samples > SILENT_PEAK) | (samples < -SILENT_PEAK))
    if not sounding.size:
        return len(samples)
    first = int(sounding[0])
    return first - KEPT_LEAD if first > LONGEST_LEAD else 0


def is_steady(samples: Any) -> bool:
    """In the band of a voice. A rumble below it varies from frame to frame."""
    whole = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].astype(np.float32)
    spectra = np.fft.rfft(whole.reshape(-1, FRAME_SAMPLES))
    hertz = np.fft.rfftfreq(FRAME_SAMPLES, 1 / SAMPLE_RATE)
    in_band = (hertz >= LOWEST_VOICE_HERTZ) & (hertz <= HIGHEST_VOICE_HERTZ)
    power = np.square(np.abs(spectra[:, in_band])).sum(axis=1)
    return bool(power.max() <= MOST_STEADY_RATIO * np.median(power))
