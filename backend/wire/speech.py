"""Speech is transcribed a window at a time. The worker keeps nothing between windows."""

from dataclasses import dataclass, field

from .requests import Request, RequestEvent

# Samples have one channel and 16 bits, little-endian.
SAMPLE_RATE = 16_000
SAMPLE_BYTES = 2
WINDOW_SAMPLES = 30 * SAMPLE_RATE
# The audio that one position of Whisper's encoder, and one step of its timestamps, stands for.
SAMPLES_PER_TOKEN = 320


@dataclass(frozen=True)
class Transcribe(Request):
    # At most one window, in base64.
    samples: str
    # None has it detected.
    language: str | None = None
    translates: bool = False
    # At 0, a window that comes out badly is tried again at higher ones.
    temperature: float = 0
    wants_words: bool = False
    # What came before: the client's text, or else the `context` of the window before.
    prompt: str = ""
    context: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    # In seconds from the start of its window.
    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word]
    # These are of its whole window.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcribed(RequestEvent):
    segments: list[Segment]
    # Where the next window begins: before any sentence that this one has cut off.
    done_samples: int
    # As given, or as detected once there is speech.
    language: str | None
    context: list[int]
