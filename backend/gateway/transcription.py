"""A recording's way through its model, a window at a time.

Each window is a request of its own to the worker. So recordings take turns, a long one shows its
progress, and one whose model was unloaded goes on where it was.
"""

import base64
import math
import re
import time
from collections.abc import Callable

from .. import wire
from ..audio.formats import refusal
from ..audio.recording import Recording
from ..catalog import speech
from ..catalog.checkpoint import Model
from ..conversation.turns import PREVIEW_CHARACTERS
from ..errors import BadRequest, about_field
from ..protocols.transcript_writer import TranscriptWriter
from ..protocols.transcriptions import AudioCall, Translations
from ..supervisor.loop_worker import LoopWorker
from ..supervisor.run import LiveRun
from ..wire.messages import Message
from ..wire.speech import SAMPLE_RATE, SAMPLES_PER_TOKEN, Transcribe, Transcribed
from . import upstream
from .engine_request import EngineRequest
from .record import Record

LOGGED = ("language", "temperature", "response_format", "timestamp_granularities", "stream")
# Whisper writes a phrase of its own for a scrap of sound that is shorter.
SHORTEST_SAMPLES = SAMPLE_RATE // 10
# A long recording lets a model that needs its memory go first, but only after a turn this long, so
# that loading does not take most of the time.
SHORTEST_TURN_SECONDS = 10
# Its names for these languages are not those of ISO 639-1.
WHISPERS_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}
DAMAGED = Message("The file is damaged or cut short. Only what could be read of it is transcribed.")


class Transcription:
    def __init__(self, writer: TranscriptWriter, record: Record) -> None:
        assert isinstance(writer.call, AudioCall)
        self._call = writer.call
        self._writer = writer
        self._record = record
        self._translates = isinstance(self._call.protocol, Translations)
        self._recording: Recording | None = None
        self._language: str | None = None
        self._done_samples = 0
        self._context: list[int] = []

    async def admit(self, model: Model) -> None:
        """Refuses what it can, and decodes the file, without loading the model."""
        call, row = self._call, self._record.row
        self._check_model(model)
        if not model.problem:
            self._language = _language_code(call.body.get("language", ""), model)
        recording = self._recording = await Recording.of(call.audio, row.key_id)
        call.audio = b""
        if recording.is_damaged:
            self._record.add_note(DAMAGED)
        self._writer.seconds = recording.seconds
        row.parameters = {name: call.body[name] for name in LOGGED if name in call.body}
        row.parameters |= {"audio_seconds": round(recording.seconds, 2)}

    def _check_model(self, model: Model) -> None:
        if model.is_attached:
            message = Message(
                "{model} is on the server {server}, to which the console passes no audio.",
                model=model.id,
                server=model.source,
            )
            raise BadRequest(message, "model")
        if self._translates and not model.problem and not speech.translates(model.config):
            raise BadRequest(
                Message("{model} was not trained to translate.", model=model.id), "model"
            )

    async def run(self, run: LiveRun, on_window: Callable[[], None]) -> None:
        worker = run.worker
        recording, record = self._recording, self._record
        assert recording and isinstance(worker, LoopWorker)
        row = record.row
        began = time.perf_counter()
        record.enter("prefill")
        try:
            while recording.samples - self._done_samples >= SHORTEST_SAMPLES:
                if run.is_making_room and time.perf_counter() - began > SHORTEST_TURN_SECONDS:
                    raise upstream.GaveWay()
                self._take(await self._ask(worker, recording))
                on_window()
        finally:
            seconds = row.stages.get("transcribe", 0) + time.perf_counter() - began
            row.stages = row.stages | {"transcribe": seconds}
        names = speech.languages_of(worker.launch.model.config)
        self._writer.language = names["en" if self._translates else self._language or "en"]
        if not record.reply.parts:
            if recording.is_damaged:
                raise refusal(Message("It is damaged, and what can be read of it has no speech."))
            record.add_note(Message("No speech was found in the audio."))
        record.reply.finish_reason = "stop"

    async def _ask(self, worker: LoopWorker, recording: Recording) -> Transcribed:
        body, key_id = self._call.body, self._record.row.key_id
        window = Transcribe(
            next(worker.request_ids),
            key_id,
            base64.b64encode(recording.window_from(self._done_samples)).decode(),
            language=self._language,
            translates=self._translates,
            temperature=body.get("temperature", 0),
            wants_words="word" in body.get("timestamp_granularities", []),
            prompt="" if self._done_samples else body.get("prompt", ""),
            context=self._context,
        )
        line = f"{wire.encode(window)}\n".encode()
        answers = []

        def follow(event: wire.RequestEvent) -> bool:
            if isinstance(event, Transcribed):
                answers.append(event)
            elif isinstance(event, wire.Ended):
                for note in event.summary.notes:
                    self._record.summary.note(note)
            return False

        request = EngineRequest(self._call, key_id, {}, data=line, id=window.id)
        await upstream.run_on_loop(worker, request, follow)
        return answers[0]

    def _take(self, heard: Transcribed) -> None:
        row, reply = self._record.row, self._record.reply
        had_text = bool(reply.parts)
        for segment in heard.segments:
            self._writer.add(segment, self._done_samples / SAMPLE_RATE)
        self._done_samples += heard.done_samples
        self._language = heard.language
        self._context = heard.context
        written = sum(len(segment.tokens) for segment in heard.segments)
        row.completion_tokens = (row.completion_tokens or 0) + written
        row.prompt_tokens = math.ceil(self._done_samples / SAMPLES_PER_TOKEN)
        row.parameters = row.parameters | {
            "transcribed_seconds": round(self._done_samples / SAMPLE_RATE, 2)
        }
        if heard.language:
            row.parameters |= {"language": heard.language}
        if reply.parts and not had_text and self._record.keep_texts:
            row.preview = reply.text()[:PREVIEW_CHARACTERS]
        self._record.save()

    def close(self) -> None:
        if self._recording:
            self._recording.close()
            self._recording = None


def _language_code(given: str, model: Model) -> str | None:
    """From a code, a locale such as en-US, or an English name. None has it detected."""
    languages = speech.languages_of(model.config)
    wanted = given.strip().lower()
    if wanted in ("", "auto"):
        return None if len(languages) > 1 else "en"
    code = re.split("[-_]", wanted)[0]
    for known, name in languages.items():
        if WHISPERS_CODES.get(code, code) == known or wanted == name:
            return known
    reason = Message(
        "{model} does not know '{language}'. It knows {known}.",
        model=model.id,
        language=given,
        known=sorted(languages),
    )
    raise BadRequest(about_field("language", reason), "language")
