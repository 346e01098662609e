"""A transcript as JSON, as text, as subtitles, or as a stream of events."""

import html
import math

from pydantic_core import to_json

from ..conversation.reply import ANSWER, Event, Reply, Said
from ..conversation.turns import Json
from ..wire.speech import Segment
from .base import Call, Writer

PLAIN_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
# A segment's `seek` counts these.
FRAMES_PER_SECOND = 100


class TranscriptWriter(Writer):
    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self.seconds = 0.0
        # Its English name.
        self.language = ""
        self._segments: list[Json] = []
        self._words: list[Json] = []
        self._format: str = call.body.get("response_format", "json")
        # Of a plain format, what the client has yet to be sent.
        self._unsent = ["WEBVTT\n\n"] if self._format == "vtt" else []
        if self._format in PLAIN_TYPES:
            self.media_type = f"{PLAIN_TYPES[self._format]}; charset=utf-8"

    def add(self, segment: Segment, offset: float) -> None:
        """`offset` is the start of its window, in seconds."""
        text = segment.text if self._segments else segment.text.lstrip()
        self.reply.say(ANSWER, text)
        start, end = round(offset + segment.start, 2), round(offset + segment.end, 2)
        described = {name: value for name, value in vars(segment).items() if name != "words"}
        described |= {"start": start, "end": end, "seek": round(offset * FRAMES_PER_SECOND)}
        self._segments.append({"id": len(self._segments), **described})
        for word in segment.words:
            times = {"start": round(offset + word.start, 2), "end": round(offset + word.end, 2)}
            self._words.append({"word": word.word.strip(), **times})
        if self._format == "text":
            self._unsent.append(text)
        elif self._format in PLAIN_TYPES:
            self._unsent.append(self._cue(start, end, " ".join(text.split())))

    def _cue(self, start: float, end: float, line: str) -> str:
        if self._format == "vtt":
            return f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(line, False)}\n\n"
        times = f"{_clock(start, ',')} --> {_clock(end, ',')}"
        return f"{len(self._segments)}\n{times}\n{line.replace('-->', '->')}\n\n"

    def write(self, event: Event) -> list[Json]:
        assert isinstance(event, Said)
        return [{"type": "transcript.text.delta", "delta": event.text}]

    def finish(self) -> list[Json]:
        heard, written = self.reply.prompt_tokens or 0, self.reply.completion_tokens or 0
        usage = {"input_tokens": heard, "output_tokens": written, "total_tokens": heard + written}
        done = {"type": "transcript.text.done", "text": self.reply.text()}
        return [done | {"usage": {"type": "tokens", **usage}}]

    def whole(self) -> Json:
        usage = {"type": "duration", "seconds": math.ceil(self.seconds)}
        answer: Json = {"text": self.reply.text(), "usage": usage}
        if self._format != "verbose_json":
            return answer
        answer |= {
            "task": "translate"
            if self.call.protocol.route.endswith("translations")
            else "transcribe",
            "language": self.language,
            "duration": round(self.seconds, 2),
            "segments": self._segments,
        }
        if "word" in self.call.body.get("timestamp_granularities", []):
            answer["words"] = self._words
        return answer

    def while_waiting(self) -> bytes:
        """A plain format may not begin with spaces, and is sent as far as it has come."""
        if self._format not in PLAIN_TYPES:
            return super().while_waiting()
        text = "".join(self._unsent)
        self._unsent = []
        return text.encode()

    def document(self) -> bytes:
        if self._format not in PLAIN_TYPES:
            return to_json(self.whole())
        return self.while_waiting() + (b"\n" if self._format == "text" else b"")


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, fraction = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{decimal_mark}{fraction:03}"
