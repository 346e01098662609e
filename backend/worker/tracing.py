"""Progress, stage timings and raw text of each request."""

import time
from typing import Any

import mlx.core as mx
from mlx_vlm.generate.ar import BatchGenerator
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.server.responses_state import prompt_has_open_thinking

from .hooks import Function, Setup, wrap
from .trace import Trace, by_uid, current


class TracedTokens:
    def __init__(self, tokens: Any, trace: Trace) -> None:
        self._tokens = tokens
        self._trace = trace
        self.close = tokens.close

    def __iter__(self) -> "TracedTokens":
        return self

    def __next__(self) -> Any:
        token = next(self._tokens)
        self._trace.add_text(token.text, token.token_count)
        return token


def install(setup: Setup) -> None:
    _follow_requests()
    _follow_prefill()


def _follow_requests() -> None:
    @wrap(ResponseGenerator, "generate")
    def generate(
        original: Function,
        self: Any,
        prompt: str,
        images: Any = None,
        audio: Any = None,
        args: Any = None,
        **rest: Any,
    ) -> Any:
        trace = args.trace = current.get()
        trace.scratch |= {"args": args, "has_images": bool(images)}
        args.emit_prompt_progress = False  # its events are no part of any protocol
        try:
            context, tokens = original(self, prompt, images, audio, args, **rest)
        finally:
            del trace.scratch["args"]
        trace.summary["prompt"] = prompt
        trace.stop_work = tokens.close
        if trace.closed:
            tokens.close()
        trace.send("started", thinking=prompt_has_open_thinking(prompt))
        return context, TracedTokens(tokens, trace)

    @wrap(ResponseGenerator, "_preprocess_request")
    def tokenize(original: Function, *args: Any, **kwargs: Any) -> Any:
        trace = current.get()
        with trace.stage("tokenize"):
            try:
                inputs = original(*args, **kwargs)
            except (ValueError, IndexError, OSError) as error:
                raise trace.refuse(f"The model cannot read this input: {error}") from error
        trace.prompt_tokens = inputs["input_ids"].size
        return inputs

    @wrap(ResponseGenerator, "_start_batch_request")
    def admit(original: Function, self: Any, request: Any, *rest: Any) -> Any:
        trace = request.args.trace
        if trace.closed:
            raise RuntimeError("The client left before its turn.")
        by_uid[getattr(self, "_next_request_uid", 0)] = trace
        token = current.set(trace)
        try:
            return original(self, request, *rest)
        finally:
            current.reset(token)

    @wrap(ResponseGenerator, "_gpu_embed")
    def embed(original: Function, self: Any, inputs: Any, *rest: Any, **kwargs: Any) -> Any:
        if inputs.get("pixel_values") is None:
            return original(self, inputs, *rest, **kwargs)
        trace = current.get()
        trace.send("prefill", done=0, cached=0)
        with trace.stage("images"):
            try:
                ids, prompt_kwargs = original(self, inputs, *rest, **kwargs)
            except ValueError as error:
                raise trace.refuse(f"The model cannot read these images: {error}") from error
            mx.eval(prompt_kwargs["inputs_embeds"])  # or the time would count as prefill
        return ids, prompt_kwargs


def _follow_prefill() -> None:
    @wrap(ResponseGenerator, "_new_batch")
    def new_batch(original: Function, self: Any, args: Any) -> Any:
        batch = original(self, args)
        # One prompt at a time: no padding is computed, and each can be stopped and cached alone.
        batch.prefill_batch_size = 1
        if args.trace.options.get("probe"):
            batch.apc = batch.apc_manager = batch.apc_mode = None
        return batch

    @wrap(ResponseGenerator, "_batch_key")
    def batch_key(original: Function, self: Any, request: Any) -> Any:
        return (*original(self, request), request.args.trace.options.get("probe"))

    @wrap(BatchGenerator, "_apc_pick_for")
    def restore(original: Function, self: Any, sequence: Any, **kwargs: Any) -> Any:
        if (trace := by_uid.get(sequence[0])) is None:
            return None
        with trace.stage("restore"):
            return original(self, sequence, **kwargs)

    @wrap(BatchGenerator, "_advance_prompt_batch")
    def prefill_chunk(original: Function, self: Any) -> Any:
        batch = self._prompt_batch
        if (trace := by_uid.get(batch.uids[0])) is None:
            return original(self)
        cached = batch._cached_tokens_per_row[0]
        if trace.prefill_began is None:
            if cached:
                with trace.stage("restore"):
                    mx.eval([layer.state for layer in batch.prompt_cache])
            trace.prefill_began = time.perf_counter()
            trace.send("prefill", done=cached, cached=cached)
        finished = original(self)
        if self._prompt_batch is None:
            done = trace.prompt_tokens
        else:
            # The engine queues chunks ahead of the device; progress and Cancel need them done.
            mx.eval([layer.state for layer in batch.prompt_cache])
            done = cached + batch._processed_prompt_columns
        trace.stages["prefill"] = time.perf_counter() - trace.prefill_began
        trace.send("prefill", done=done, cached=cached)
        return finished
