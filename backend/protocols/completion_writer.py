"""Write replies to /v1/completions."""

import codecs

from ..conversation.logprobs import ScoredToken
from ..conversation.reply import Event, Logprobs, PromptLogprobs, Reply, Said
from ..conversation.turns import Json
from .base import Call
from .chat_writer import ChoiceWriter


class Offsets:
    """Where each token begins in a text, in characters. The bytes of one character share its place."""

    def __init__(self, start: int = 0) -> None:
        self._position = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: list[ScoredToken]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            self._position += len(self._decoder.decode(token.spelled))
        return offsets


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, call: Call, reply: Reply) -> None:
        super().__init__(call, reply)
        self._echoes = call.body.get("echo", False)
        self._has_echoed = False
        self._in_prompt = Offsets()
        self._in_reply: Offsets | None = None

    @property
    def _prompt(self) -> str:
        conversation = self.call.conversation
        return self.reply.prompt_text if conversation.prompt_ids else conversation.turns[0].text

    def write(self, event: Event) -> list[Json]:
        if isinstance(event, Said):
            return [self._chunk(self._echo() + event.text)]
        if isinstance(event, PromptLogprobs):
            return [self._chunk(self._echo(), self._of_prompt(event.tokens, self._in_prompt))]
        if isinstance(event, Logprobs):
            self._in_reply = self._in_reply or Offsets(len(self._prompt))
            return [self._chunk(self._echo(), _of_reply(event.tokens, self._in_reply))]
        return []

    def _echo(self) -> str:
        if self._has_echoed or not self._echoes:
            return ""
        self._has_echoed = True
        return self._prompt

    def _of_prompt(self, tokens: list[ScoredToken], offsets: Offsets) -> Json:
        """A tokenizer that normalizes a text can spell a longer one."""
        length = len(self._prompt)
        return _columns(tokens, [min(offset, length) for offset in offsets.of(tokens)])

    def keep_alive(self) -> list[Json]:
        return [self._chunk("")]

    def _last_chunk(self) -> Json:
        return self._chunk(self._echo(), finish=self.reply.finish_reason)

    def _chunk(self, text: str, logprobs: Json | None = None, finish: str | None = None) -> Json:
        choice = {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": finish}
        return {**self.head, "choices": [choice]}

    def _whole_choice(self) -> Json:
        reply = self.reply
        logprobs = None
        if "logprobs" in self.call.body:
            earlier = self._of_prompt(reply.prompt_logprobs, Offsets())
            later = _of_reply(reply.logprobs, Offsets(len(self._prompt)))
            logprobs = {name: earlier[name] + later[name] for name in earlier}
        echo = self._prompt if self._echoes else ""
        return {"text": echo + reply.text(), "logprobs": logprobs}


def _of_reply(logprobs: list[Json], offsets: Offsets) -> Json:
    tokens = list(map(ScoredToken.of, logprobs))
    return _columns(tokens, offsets.of(tokens))


def _columns(tokens: list[ScoredToken], offsets: list[int]) -> Json:
    return {
        "tokens": [token.name for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [token.likeliest for token in tokens],
        "text_offset": offsets,
    }
