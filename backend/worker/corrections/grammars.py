"""Enforce the console's grammar while decoding, and make an unusable one a 400."""

import functools
import json
from typing import Any

import llguidance
import llguidance.hf
import mlx.core as mx
from llguidance.gbnf_to_lark import any_to_lark
from mlx_vlm import server
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.structured import LLGuidanceLogitsProcessor

from .. import wire
from ..hooks import Function, Setup, wrap
from ..messages import Message
from ..request_state import RequestState, current

# Without forcing, the model spells a fixed text with the tokens that it was trained on.
OPTIONS = '%llguidance {"no_forcing": true, "allow_invalid_utf8": true}'
# The probability that the model must give to the grammar's tokens, to go on past a possible end.
SURE = 0.9
# An error goes on to quote the whole grammar.
MOST_ERROR_CHARACTERS = 200


class Vocabulary:
    """A tokenizer for llguidance, in which the control tokens of a grammar are ordinary text.

    A marker such as <tool_call> is one control token in one model and several plain ones in the
    next. As text, one grammar fits both.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, markers: str) -> None:
        self._plain = llguidance.hf.from_tokenizer(tokenizer, slices=[])
        self.eos_token_id = self._plain.eos_token
        ids = range(self._plain.vocab_size)
        self.tokens = [self._plain.decode_bytes([token]) for token in ids]
        allowed = markers.encode()
        self.special_token_ids = [
            token
            for token in ids
            if self._plain.is_special_token(token) and self.tokens[token] not in allowed
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._plain.tokenize_bytes(text)


class FailsAlone(LLGuidanceLogitsProcessor):  # type: ignore[misc]
    """A grammar can turn out to have no way on. The engine would fail the whole batch for that."""

    def __init__(self, grammar: str, tokenizer: Any, state: RequestState) -> None:
        super().__init__(grammar, tokenizer)
        self._summary = state.summary

    def _consume_tokens(self, last_tokens: list[int]) -> None:
        try:
            super()._consume_tokens(last_tokens)
        except ValueError as error:  # llguidance now allows only the end, and `tracing` fails it
            cause = str(error).partition("\n")[0][:MOST_ERROR_CHARACTERS]
            self._summary.refusal = wire.Refusal(_unenforceable(cause), of_format=True)


class EndsUnlessSure(FailsAlone):
    """Where the reply may end, it does, unless the model itself means to go on in the grammar.

    A weak model would rather write something else than either end or call again. With all else
    masked, it would call again, until the output limit.
    """

    # The engine's shortcut for some models fetches the mask alone, without the logits.
    prepare_next_token_mask = None

    def _apply_bitmask(self, logits: Any) -> Any:
        masked = super()._apply_bitmask(logits)
        if not self.ll_matchers[0].is_accepting():
            return masked
        share = mx.exp(mx.logsumexp(masked, axis=-1) - mx.logsumexp(logits, axis=-1))
        is_end = mx.arange(logits.shape[-1]) == self.llg_tokenizer.eos_token
        return mx.where((share[:, None] > SURE) | is_end, masked, -mx.inf)


@functools.cache
def _tokenizer(generator: Any, markers: str) -> llguidance.LLTokenizer:
    """It takes a second or two for a large vocabulary."""
    with generator._tokenizer_lock:
        vocabulary = Vocabulary(generator.tokenizer, markers)
    ends = sorted(token for token in generator.stop_tokens if token < len(vocabulary.tokens))
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=ends or None)


def _compile(grammar: wire.Grammar, in_reasoning: bool, tokenizer: llguidance.LLTokenizer) -> str:
    start = grammar.start_in_reasoning if in_reasoning else grammar.start
    parts = [{"name": "reply", "lark_grammar": f"{OPTIONS}\nstart: {start}\n{grammar.rules}"}]
    if grammar.gbnf is not None:
        name = wire.GBNF_RULE.removeprefix("@")
        parts.append({"name": name, "lark_grammar": any_to_lark(grammar.gbnf)})
    compiled = json.dumps({"grammars": parts})
    is_error, problems = llguidance.LLMatcher.validate_grammar_with_warnings(compiled, tokenizer)
    if is_error:
        raise ValueError(" ".join(problems[0].split())[:MOST_ERROR_CHARACTERS])
    return compiled


def _processor(generator: Any, state: RequestState) -> Any:
    failure: Exception | None = None
    for grammar in state.shaping.grammars:
        try:
            tokenizer = _tokenizer(generator, grammar.markers)
            compiled = _compile(grammar, state.prompt_opens_reasoning, tokenizer)
        except Exception as error:  # the reader of GBNF raises plain exceptions
            failure = error
            continue
        if grammar.structure_only:
            state.summary.notes.append(
                Message(
                    "Some of the schema's limits on values were not enforced: {error}",
                    error=failure,
                )
            )
        kind = EndsUnlessSure if grammar.repeats else FailsAlone
        return kind(compiled, tokenizer, state)
    assert failure
    raise _refusal(failure) from failure


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "generate")
    def constrain(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        state = current.get()
        if state.shaping.grammars:
            kwargs["args"].logits_processors = [_processor(self, state)]
            kwargs["args"].enable_thinking = False  # or the engine waits for </think> to begin
        return original(self, *args, **kwargs)

    @wrap(server, "build_json_schema_logits_processor")
    def compile_schema(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError as error:
            raise _refusal(error) from error


def _refusal(error: Exception) -> ValueError:
    return current.get().refuse(_unenforceable(error), of_format=True)


def _unenforceable(error: object) -> Message:
    return Message("It cannot be enforced: {error}", error=error)
