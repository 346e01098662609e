"""Speculate only where the result stays right, and count drafts per request.

With a drafter the engine ignores penalties, zeroes logprobs and fails on a JSON schema. Here
the generator holds no drafter, and only the batches of eligible requests are given one.
"""

from collections import Counter
from typing import Any

from mlx_vlm.generate.ar import SpeculativeGenerationBatch
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.speculative.common import speculative_stats_since, speculative_stats_snapshot

from . import lookup
from .hooks import Function, Setup, Unavailable, wrap
from .trace import by_uid


def _obstacle(args: Any, kind: str) -> str | None:
    obstacles = {
        "penalties": args.repetition_penalty not in (None, 1)
        or args.presence_penalty
        or args.frequency_penalty,
        "logit_bias": args.logit_bias,
        "logprobs": args.logprobs,
        "a JSON schema": args.logits_processors,
        "images": args.trace.scratch["has_images"] and kind != "lookup",
    }
    return next((name for name, present in obstacles.items() if present), None)


def install(setup: Setup) -> None:
    kind = setup.settings["speculation"]
    if kind == "off":
        return
    drafters = []

    @wrap(ResponseGenerator, "_initialize_model")
    def set_drafter_aside(original: Function, self: Any) -> None:
        original(self)
        if kind != "lookup" and (self.draft_model is None or self.draft_kind != kind):
            raise Unavailable(f"The engine cannot use this draft model for {kind} on this model.")
        drafters.append(self.draft_model)
        self.draft_model = self.draft_kind = None

    @wrap(ResponseGenerator, "_batch_key")
    def batch_key(original: Function, self: Any, request: Any) -> Any:
        trace = request.args.trace
        if obstacle := _obstacle(request.args, kind):
            trace.notes.append(f"Ran without speculation, which cannot honour {obstacle}.")
        trace.scratch["speculative"] = obstacle is None
        return (*original(self, request), obstacle is None)

    @wrap(ResponseGenerator, "_new_batch")
    def new_batch(original: Function, self: Any, args: Any) -> Any:
        batch = original(self, args)
        if args.trace.scratch["speculative"] and kind != "lookup":
            batch.draft_model, batch.draft_kind = drafters[0], kind
        return batch

    @wrap(SpeculativeGenerationBatch, "next")
    def count_drafts(original: Function, self: Any) -> Any:
        before = speculative_stats_snapshot(self.draft_model)
        responses = original(self)
        setup.facts.setdefault("observed", {})["speculation"] = kind
        # The engine's counters are for the whole batch, whose rows all get drafts of one length.
        rounds, _, tokens = speculative_stats_since(self.draft_model, before)
        drafted = tokens // rounds if rounds else 0
        for uid, emitted in Counter(response.uid for response in responses).items():
            if trace := by_uid.get(uid):
                summary = trace.summary
                summary["drafted"] = summary.get("drafted", 0) + drafted
                summary["accepted"] = summary.get("accepted", 0) + emitted - 1
        return responses

    if kind == "lookup":
        lookup.install(setup)
