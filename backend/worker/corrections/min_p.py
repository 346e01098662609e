"""`min_p`, which the engine's server reads from a request and then leaves out of its sampler."""

from typing import Any

from mlx_vlm.sample_utils import apply_min_p
from mlx_vlm.server.generation import ResponseGenerator

from ..hooks import Function, Setup, wrap


def install(setup: Setup) -> None:
    @wrap(ResponseGenerator, "_make_sampler")
    def make_sampler(original: Function, self: Any, args: Any) -> Any:
        sampler = original(self, args)
        if sampler and args.min_p:
            others = sampler._apply_filters
            sampler._apply_filters = lambda logprobs: apply_min_p(others(logprobs), args.min_p)
        return sampler

    @wrap(ResponseGenerator, "_batch_key")
    def batch_key(original: Function, self: Any, request: Any) -> Any:
        return (*original(self, request), request.args.min_p)
