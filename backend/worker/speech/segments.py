"""Cut a window's tokens into segments at their timestamps."""

from dataclasses import dataclass

from ...wire.speech import SAMPLE_RATE, SAMPLES_PER_TOKEN, WINDOW_SAMPLES

# A recording advances by at least this much with each window.
LEAST_ADVANCE = SAMPLE_RATE


@dataclass(frozen=True)
class Span:
    # In samples.
    start: int
    end: int
    # With its timestamps.
    tokens: list[int]


def split(tokens: list[int], first_timestamp: int, samples: int) -> tuple[list[Span], int]:
    """Also the samples that are done with. What the window's end has cut off is left to the next.

    Each segment is a timestamp, its text, and another timestamp.
    """
    spans: list[Span] = []
    open_tokens: list[int] = []
    start = 0
    for token in tokens:
        open_tokens.append(token)
        if token < first_timestamp:
            continue
        time = min(samples, (token - first_timestamp) * SAMPLES_PER_TOKEN)
        if len(open_tokens) > 1:
            spans.append(Span(start, time, open_tokens))
            open_tokens = []
        start = time
    has_open_text = any(token < first_timestamp for token in open_tokens)
    done = spans[-1].end if spans else 0
    # Whisper says with a last, bare timestamp that speech goes on.
    is_at_end = samples < WINDOW_SAMPLES and samples - done < SAMPLE_RATE
    has_more = has_open_text or (bool(open_tokens) and not is_at_end)
    if has_more and done >= LEAST_ADVANCE:
        return spans, done
    if has_open_text:
        spans.append(Span(start, samples, open_tokens))
    return spans, samples
