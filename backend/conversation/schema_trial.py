"""Compile a schema as mlx-vlm would, in a child process, to see whether the process survives."""

import contextlib


def compile_once(schema: bytes) -> None:
    import llguidance  # not in the console, which imports this file for its function's name

    with contextlib.suppress(ValueError):  # the engine will name a mistake itself
        grammar = llguidance.JsonCompiler().compile(schema.decode())
        llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
