"""Turn a reply's tokens into the events that the console reads."""

from ... import wire
from .detokenize import Detokenizer, EngineDetokenizer
from .engine_parsers import EngineReader

# OpenAI's figure for a token that cannot be chosen. JSON has no infinity.
LOWEST_LOGPROB = -9999.0


class ReplyWriter:
    def __init__(
        self,
        detokenizer: Detokenizer | EngineDetokenizer,
        opening: str = "",
        reader: EngineReader | None = None,
        scores_end: bool = False,
    ) -> None:
        """`opening` goes before the first token: the marker with which the prompt opened reasoning.

        With `scores_end`, the token that ends the reply has logprobs too, though it has no text.
        """
        self._scores_end = scores_end
        self._detokenizer = detokenizer
        self._opening = opening
        self._reader = reader

    def write(
        self,
        request_id: int,
        token: int | None,
        scores: list[tuple[int, float]],
        summary: wire.RequestSummary,
    ) -> wire.Decoded:
        """`summary.finish_reason` is set if the token is the last. With none, what was held back is given."""
        text = self._opening
        self._opening = ""
        logprobs = []
        is_end = summary.finish_reason == "stop"
        for token_id, value in scores if self._scores_end or not is_end else ():
            spelled = self._detokenizer.bytes_of_next(token_id)
            if is_end and token_id == token:
                spelled = b""
            logprobs.append(wire.Logprob(list(spelled), max(value, LOWEST_LOGPROB)))
        if token is not None and not is_end:
            text += self._detokenizer.add(token)
        if summary.finish_reason:
            text += self._detokenizer.finish()
        if self._reader is None:
            return wire.Decoded(request_id, text, logprobs, token=token)
        answer, reasoning, unread_call = self._reader.feed(text, summary)
        return wire.Decoded(request_id, answer, logprobs, reasoning, unread_call, token)
