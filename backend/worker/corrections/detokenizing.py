"""Send exactly the text and the bytes of the tokens.

The engine drops a continuation's first space, trusts the decoder that a tokenizer declares, and gives
part of a character the bytes of U+FFFD in logprobs.
"""

import importlib
from typing import Any

from mlx_vlm.server.generation import ResponseGenerator

from ..engine.detokenize import Detokenizer, Vocabulary
from ..hooks import Function, Setup, wrap
from ..request_state import current, state_of


class Streamer:
    """Stands in for the engine's own."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer

    def advance(self, token: int, finish_reason: str | None) -> str:
        text = "" if finish_reason == "stop" else self._detokenizer.add(token)
        return text + self.finalize() if finish_reason else text

    def finalize(self) -> str:
        return self._detokenizer.finish()


def install(setup: Setup) -> None:
    app = importlib.import_module("mlx_vlm.server.app")

    @wrap(ResponseGenerator, "_initialize_model")
    def read_vocabulary(original: Function, self: Any) -> None:
        original(self)
        self.vocabulary = Vocabulary(self.tokenizer)

    @wrap(ResponseGenerator, "_start_batch_request")
    def stream_exactly(original: Function, self: Any, request: Any, batch: Any, active: Any) -> Any:
        state, earlier = state_of(request.args), set(active)
        if self.vocabulary.spelling:
            continues_text = state.is_raw_prompt or bool(state.shaping.begins_answer)
            state.detokenizer = Detokenizer(self.vocabulary, continues_text)
        batch = original(self, request, batch, active)
        if state.detokenizer:
            for uid in active.keys() - earlier:
                active[uid]["streamer"] = Streamer(state.detokenizer)
        return batch

    @wrap(app, "_decode_token")
    def true_bytes(original: Function, tokenizer: Any, token_id: int) -> Any:
        state = current.get()
        if state.detokenizer is None:
            return original(tokenizer, token_id)
        spelled = state.detokenizer.bytes_of(int(token_id), state.generated_tokens - 1)
        return spelled.decode(errors="replace"), list(spelled)
