"""One window of audio, as one step of the loop."""

import base64
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_audio.stt.models.whisper import audio, timing

from ... import wire
from ...wire.messages import Message
from ...wire.speech import (
    SAMPLE_RATE,
    SAMPLES_PER_TOKEN,
    WINDOW_SAMPLES,
    Segment,
    Transcribe,
    Transcribed,
    Word,
)
from ..engine.refusals import ClientLeft
from ..engine.sequence import Sequence
from ..engine.text_batches import Steps
from . import decoding, loudness, segments

FULL_SCALE = 32_768
# Text that took a higher temperature than this is no guide to the next window.
MOST_GUIDING_TEMPERATURE = 0.5
# What a step holds at once, in copies of a layer's scores and of its values.
SCORE_COPIES = 3
HIDDEN_COPIES = 24


class Window(Steps):
    def __init__(self, model: Any, request: Transcribe, sequence: Sequence) -> None:
        self._model = model
        self._request = request
        self._sequence = sequence
        self._samples = np.frombuffer(base64.b64decode(request.samples), "<i2")
        super().__init__([len(self._samples) // SAMPLES_PER_TOKEN])

    def least_bytes(self) -> int:
        """Any window is padded to the full length."""
        dims = self._model.dims
        positions = dims.n_audio_ctx
        encoder = HIDDEN_COPIES * positions * dims.n_audio_state
        if not self._model.config.fuses_attention:
            encoder += SCORE_COPIES * dims.n_audio_head * positions**2
        text = dims.n_text_ctx // 2
        scores = dims.n_text_head * text if self._request.wants_words else 0
        for_each_layer = positions * (2 * dims.n_text_state + scores)
        decoder = dims.n_text_layer * for_each_layer + 2 * text * dims.n_vocab
        return int(self._model.dtype.size * (encoder + decoder))

    def step(self, free_bytes: float) -> wire.RequestEvent:
        self.waiting = []
        try:
            return self._transcribe()
        except ClientLeft:
            return self._nothing([])

    def _nothing(self, context: list[int], samples: int = 0) -> Transcribed:
        """For so many samples, or else for all."""
        request = self._request
        return Transcribed(request.id, [], samples or len(self._samples), request.language, context)

    def _transcribe(self) -> Transcribed:
        model, request = self._model, self._request
        context = self._context()
        if silence := loudness.silence_to_skip(self._samples):
            return self._nothing(context, silence)
        mel = self._spectrogram()
        features = model.encoder(mel[None])
        mx.eval(features)
        language = request.language or self._detect_language(features)
        check_client = self._sequence.check_client
        result = decoding.decode(model, features, request, language, context, check_client)
        is_noise = decoding.doubts_speech(result) and loudness.is_steady(self._samples)
        if is_noise or decoding.is_silent(result):
            return self._nothing(context)
        tokenizer = model.get_tokenizer(
            language, "translate" if request.translates else "transcribe"
        )
        spans, done = segments.split(result.tokens, tokenizer.timestamp_begin, len(self._samples))
        found = self._segments(spans, result, tokenizer, mel)
        if result.temperature > MOST_GUIDING_TEMPERATURE:
            context = []
        else:
            context = context + [token for segment in found for token in segment.tokens]
        return Transcribed(request.id, found, done, language, context[-self._most_context :])

    @property
    def _most_context(self) -> int:
        return int(self._model.dims.n_text_ctx) // 2 - 1

    def _context(self) -> list[int]:
        prompt = self._request.prompt.strip()
        if not prompt:
            return self._request.context
        tokens: list[int] = self._model.get_tokenizer().encode(f" {prompt}")
        if len(tokens) > self._most_context:
            self._sequence.summary.note(
                Message(
                    "Whisper reads only the last {limit} of the prompt's {count:,} tokens.",
                    limit=self._most_context,
                    count=len(tokens),
                )
            )
        return tokens[-self._most_context :]

    def _spectrogram(self) -> Any:
        padded = np.zeros(WINDOW_SAMPLES, np.float32)
        padded[: len(self._samples)] = self._samples / FULL_SCALE
        return audio.log_mel_spectrogram(padded, self._model.dims.n_mels).astype(self._model.dtype)

    def _detect_language(self, features: Any) -> str:
        if not self._model.is_multilingual:
            return "en"
        _, (chances,) = self._model.detect_language(features)
        return str(max(chances, key=chances.get))

    def _segments(
        self, spans: list[segments.Span], result: Any, tokenizer: Any, mel: Any
    ) -> list[Segment]:
        """In between, they have the form that the library adds the words to."""
        timed: list[dict[str, Any]] = []
        for span in spans:
            text = tokenizer.decode([token for token in span.tokens if token < tokenizer.eot])
            # One that begins at the recording's end was made up for the padding.
            if text.strip() and span.start < span.end:
                times = {"start": span.start / SAMPLE_RATE, "end": span.end / SAMPLE_RATE}
                timed.append({"seek": 0, "text": text, "tokens": span.tokens, "words": [], **times})
        if self._request.wants_words:
            timing.add_word_timestamps(
                segments=timed,
                model=self._model,
                tokenizer=tokenizer,
                mel=mel,
                num_frames=len(self._samples) // audio.HOP_LENGTH,
                last_speech_timestamp=0.0,
            )
        return [
            Segment(
                start=float(one["start"]),
                end=float(one["end"]),
                text=one["text"],
                tokens=one["tokens"],
                words=[Word(w["word"], float(w["start"]), float(w["end"])) for w in one["words"]],
                temperature=result.temperature,
                avg_logprob=result.avg_logprob,
                compression_ratio=result.compression_ratio,
                no_speech_prob=result.no_speech_prob,
            )
            for one in timed
        ]
