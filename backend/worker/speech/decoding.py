"""Decode one encoded window into tokens, at a higher temperature if it comes out badly."""

import secrets
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_audio.stt.models.whisper.decoding import DecodingOptions, DecodingTask

from ...wire.speech import Transcribe

# These are the values of OpenAI's own transcriber.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MOST_COMPRESSION = 2.4
LEAST_LOGPROB = -1.0
MOST_NO_SPEECH = 0.6


class TimestampOrder:
    """Goes before the library's rules for timestamps.

    Those let a timestamp go back, and weigh the timestamps that they forbid against the text, which
    can leave no token at all.
    """

    def __init__(self, task: Any, before_token: Callable[[], None]) -> None:
        # Not the task itself, which holds this: the circle would keep its KV cache in memory.
        self._first_timestamp = task.tokenizer.timestamp_begin
        self._sample_begin = task.sample_begin
        self._before_token = before_token
        self._ids = mx.arange(task.model.dims.n_vocab)

    def apply(self, logits: Any, tokens: Any) -> Any:
        self._before_token()
        first = self._first_timestamp
        written = tokens[0, self._sample_begin :].tolist()
        timestamps = [token for token in written if token >= first]
        if not timestamps:
            return logits
        if written[-1] < first:  # a segment is open, and ends after it began
            earliest = timestamps[-1] + 1
        elif len(written) == 1 or written[-2] >= first:  # one has just begun, and needs its text
            earliest = self._ids.size
        else:
            earliest = timestamps[-1]
        return mx.where((self._ids >= first) & (self._ids < earliest), -mx.inf, logits)


def doubts_speech(result: Any) -> bool:
    return bool(result.no_speech_prob > MOST_NO_SPEECH)


def is_silent(result: Any) -> bool:
    return doubts_speech(result) and result.avg_logprob < LEAST_LOGPROB


def decode(
    model: Any,
    features: Any,
    request: Transcribe,
    language: str,
    context: list[int],
    before_token: Callable[[], None],
) -> Any:
    """Returns the library's `DecodingResult`."""
    mx.random.seed(secrets.randbits(32) if request.temperature else 0)
    results = []
    for temperature in [request.temperature] if request.temperature else TEMPERATURES:
        options = DecodingOptions(
            task="translate" if request.translates else "transcribe",
            language=language,
            temperature=float(temperature),
            prompt=context,
            fp16=model.dtype == mx.float16,
        )
        task = DecodingTask(model, options)
        task.logit_filters.insert(-1, TimestampOrder(task, before_token))
        result = task.run(features)[0]
        is_good = (
            result.compression_ratio <= MOST_COMPRESSION and result.avg_logprob >= LEAST_LOGPROB
        )
        if is_good or is_silent(result):
            return result
        has_ended = len(result.tokens) < min(task.sample_len, task.n_ctx - task.sample_begin)
        results.append((has_ended, result.avg_logprob, result))
    # A loop is likely enough, but runs into the limit.
    return max(results, key=lambda one: one[:2])[2]
